"""The text of a program that is one custom call."""


def program(result, target, operands, attributes=""):
    lines = [f"  p{i} = {shape} parameter({i})" for i, shape in enumerate(operands)]
    names = ", ".join(f"p{i}" for i in range(len(operands)))
    call = f'  ROOT y = {result} custom-call({names}), custom_call_target="{target}"{attributes}'
    return "\n".join(["HloModule m", "ENTRY main {", *lines, call, "}"])


def ffi(attributes):
    return f", api_version=API_VERSION_TYPED_FFI, backend_config={{{attributes}}}"
