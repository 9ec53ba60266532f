"""Runs paddle2onnx, in a process of its own. It imports nothing of Slipway's.

Arguments: the converter's folder, Paddle's folder, the program, the weights or "", the ONNX file.
"""

import json
import re
import resource
import sys
from pathlib import Path
from typing import Any

# paddle2onnx raises this if an operator needs it.
_OPSET = 17
_STRUCTURAL = {"data", "feed", "fetch", "if", "while"}
_NEW_PROCESS = {"os.exec", "os.fork", "os.posix_spawn", "os.system", "subprocess.Popen"}
# Newer Paddles have made these attributes doubles, and widen them as they load an older file.
# paddle2onnx reads floats: it refuses a list of doubles, and silently misreads a single one.
_WIDENED = {
    "1.bicubic_interp": {"scale"},
    "1.bilinear_interp": {"scale"},
    "1.group_norm": {"epsilon"},
    "1.layer_norm": {"epsilon"},
    "1.leaky_relu": {"negative_slope"},
    "1.linear_interp": {"scale"},
    "1.logit": {"eps"},
    "1.nearest_interp": {"scale"},
    "1.pad3d": {"pad_value"},
    "1.softplus": {"beta", "threshold"},
    "1.trilinear_interp": {"scale"},
}


def main() -> None:
    converter, libraries, program, weights, output = sys.argv[1:]
    # The converter aborts on an operator that it lacks.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.path = [converter, *sys.path, libraries]
    import paddle

    paddle.disable_signal_handler()
    sys.addaudithook(_forbid_pip)
    import paddle2onnx  # type: ignore[import-not-found]

    staged = Path("staged.json")
    output_names: list[str] = []
    if program.endswith(".pdmodel"):
        with paddle.pir_utils.OldIrGuard():
            executor = paddle.static.Executor(paddle.CPUPlace())
            old, _, outputs = paddle.static.load_inference_model(
                program.removesuffix(".pdmodel"), executor
            )
        output_names = [variable.name for variable in outputs]
        translated = paddle.pir.translate_to_pir(old.desc)
        paddle2onnx.load_parameter(translated)
        paddle2onnx.save_program(translated, staged.stem)
        weights = weights and f"{staged.stem}.pdiparams"
    else:
        # Saved again, it is of this Paddle's version and will be loaded as we leave it.
        loaded = paddle.pir.Program()
        paddle.base.core.deserialize_pir_program(program, loaded)
        paddle.base.core.serialize_pir_program(loaded, str(staged))
    content = json.loads(staged.read_bytes(), object_hook=lambda op: _mend(op, output_names))
    staged.write_text(json.dumps(content), encoding="utf-8")
    # The converter does not say which operators it lacks. It lists many by their old names.
    listed = paddle2onnx.utils.get_all_supported_operators_pir()
    known = {*listed, *map(paddle.base.core._get_phi_kernel_name, listed), *_STRUCTURAL}
    used = set(re.findall(r'"#": "1\.(\w+?)_?", "A"', staged.read_text(encoding="utf-8")))
    if unknown := sorted(used - {name.rstrip("_") for name in known}):
        print(f"It lists no support for {', '.join(unknown)}.")
    paddle2onnx.export(
        str(staged),
        weights,
        output,
        opset_version=_OPSET,
        external_file=f"{output}.data",
        # Its optimiser is what runs pip, and every engine folds constants anyway.
        optimize_tool=None,
    )


def _forbid_pip(event: str, arguments: tuple[Any, ...]) -> None:
    is_pip = event == "import" and arguments[0].partition(".")[0] in ("pip", "ensurepip")
    if is_pip or event in _NEW_PROCESS:
        raise PermissionError("The converter may not run pip or any other program.")


def _mend(op: dict[str, Any], output_names: list[str]) -> dict[str, Any]:
    """Called on every JSON object of the program; operators have their name under "#"."""
    kind = op.get("#", "")
    if kind not in _WIDENED and kind != "1.fetch":
        return op
    attributes = {attribute["N"]: attribute["AT"] for attribute in op["A"]}
    if kind == "1.fetch" and output_names:
        # Translation from the old format renames the outputs.
        attributes["name"]["D"] = output_names[attributes["col"]["D"]]
    for name in _WIDENED.get(kind, set()) & attributes.keys():
        value = attributes[name]
        for number in value["D"] if value["#"] == "0.a_array" else [value]:
            if number["#"] == "0.a_f64":
                number["#"] = "0.a_f32"
    return op


if __name__ == "__main__":
    main()
