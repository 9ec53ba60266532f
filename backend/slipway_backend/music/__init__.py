"""HeartMuLa: a generator writes frames of codes, and a codec turns them into sound."""
