"""A mypy plugin that replaces NumPy's longest overload lists by one signature, so that array code checks in minutes.

NumPy overloads its operators and functions for each dtype. With an unspecified dtype mypy tries every overload, and
infers the arguments again for each, so its time is exponential in the depth of an expression. With this plugin, arrays
and their attributes are checked, an operator returns an array, and a heavily overloaded function returns `Any`.
"""

from mypy.nodes import ARG_STAR, ARG_STAR2, MypyFile, OverloadedFuncDef, TypeInfo
from mypy.plugin import Plugin
from mypy.types import AnyType, Overloaded, TypeOfAny
from mypy.typevars import fill_typevars_with_any

MAX_OVERLOADS = 4
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
OPERATORS = {f"__{prefix}{name}__" for name in ARITHMETIC for prefix in ("", "r", "i")}
OPERATORS |= {f"__{name}__" for name in ("lt", "le", "gt", "ge")}


class NumpyPlugin(Plugin):
    is_applied = False

    def get_method_signature_hook(self, fullname: str) -> None:
        """mypy calls this while it checks code, when NumPy's stubs are loaded. It adds no hook."""
        modules: dict[str, MypyFile] = self._modules or {}
        if self.is_applied or "numpy" not in modules or "ndarray" not in modules["numpy"].names:
            return
        self.is_applied, any_type = True, AnyType(TypeOfAny.special_form)
        array = modules["numpy"].names["ndarray"].node
        assert isinstance(array, TypeInfo)
        for name, symbol in (*modules["numpy"].names.items(), *array.names.items()):
            function = symbol.node
            if not isinstance(function, OverloadedFuncDef) or not isinstance(function.type, Overloaded):
                continue
            if len(function.type.items) > MAX_OVERLOADS and name != "__new__":
                signature = function.type.items[0]
                # mypy reads the operands of a special method by position.
                if not name.startswith("__"):
                    signature = signature.copy_modified([any_type] * 2, [ARG_STAR, ARG_STAR2], [None, None])
                signature = signature.copy_modified(
                    arg_types=[any_type] * len(signature.arg_types),
                    ret_type=fill_typevars_with_any(array) if name in OPERATORS else any_type,
                    variables=[],
                    unpack_kwargs=False,
                )
                function.type = Overloaded([signature])

    get_function_signature_hook = get_method_signature_hook


def plugin(version: str) -> type[Plugin]:
    return NumpyPlugin
