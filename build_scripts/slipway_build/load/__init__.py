"""Load tests. Only `user` and `stage` import Locust, which patches the process for gevent."""
