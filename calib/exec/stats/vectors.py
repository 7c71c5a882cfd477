"""Pointers and SIMD vectors for the kernels.

The compiler vectorizes neither a sum of floats nor a loop that also counts a histogram, so the kernels do it by hand.
A vector has `WIDTH` floats on every processor, and LLVM splits it into as many registers as that takes.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16

Pointer = Any
"""The address of some elements, which is indexed as an array is."""
Vector = Any
"""It has +, - and *."""

_INDEX = ir.IntType(32)


class VectorType(types.Type):  # type: ignore[misc]
    """Numba's type for a vector of float32 or float64."""

    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"vector({element})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), WIDTH))


def _define_operator(symbol: Any, instruction: str) -> None:
    type_callable(symbol)(lambda context: lambda a, b: a if isinstance(a, VectorType) and a == b else None)
    lower_builtin(symbol, VectorType, VectorType)(
        lambda context, builder, signature, arguments: getattr(builder, instruction)(*arguments, flags=["contract"])
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


def _instruction(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a function for kernels from one that emits its code, given a builder, the result's type and the arguments.

    `result` gives the type of its result from those of its arguments.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = [builder.extract_value(arguments[0], at) for at in range(len(signature.args[0]))]
            return emit(builder, context.get_value_type(signature.return_type), *values)

        def typed(context: Any, *arguments: Any) -> Any:
            return result(*arguments)(types.StarArgTuple.from_types(arguments)), generate

        typed.__name__, typed.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(typed)

    return define


@_instruction(lambda address, dtype: numba.types.CPointer(dtype.instance_type))
def pointer(builder: Any, result: Any, address: Any, dtype: Any) -> Any:
    """The elements of type `dtype` at an integer address."""
    return builder.inttoptr(address, result)


@_instruction(VectorType)
def repeated(builder: Any, result: Any, value: Any) -> Any:
    """A vector of one float."""
    return _repeat(builder, value)


@_instruction(lambda elements, at: VectorType(elements.dtype))
def load(builder: Any, result: Any, elements: Any, at: Any) -> Any:
    """The vector that starts at `elements[at]`."""
    return builder.load(_address(builder, elements, at, result), align=4, typ=result)


@_instruction(lambda elements, at, count, rest: rest)
def load_some(builder: Any, result: Any, elements: Any, at: Any, count: Any, rest: Any) -> Any:
    """`rest`, with its first `count` floats from `elements[at]` on. Nothing beyond them is read."""
    positions = ir.Constant(ir.VectorType(_INDEX, WIDTH), list(range(WIDTH)))
    wanted = builder.icmp_signed("<", positions, _repeat(builder, builder.trunc(count, _INDEX)))
    arguments = [_address(builder, elements, at, result), _INDEX(4), wanted, rest]
    name = f"llvm.masked.load.v{WIDTH}{result.element.intrinsic_name}.p0"
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), arguments)


@_instruction(lambda elements, at, vector: types.none)
def store(builder: Any, result: Any, elements: Any, at: Any, vector: Any) -> Any:
    """Write a vector from `elements[at]` on."""
    builder.store(vector, _address(builder, elements, at, vector.type), align=4)
    return result(None)


@_instruction(lambda vector: VectorType(types.float64))
def widened(builder: Any, result: Any, vector: Any) -> Any:
    """As float64."""
    return builder.fpext(vector, result)


@_instruction(lambda a, b: a)
def minimum(builder: Any, result: Any, a: Any, b: Any) -> Any:
    """The lesser of each pair; that of `b` if either is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@_instruction(lambda a, b: a)
def maximum(builder: Any, result: Any, a: Any, b: Any) -> Any:
    """The greater of each pair; that of `b` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_instruction(lambda vector: vector.element)
def sum_of(builder: Any, result: Any, vector: Any) -> Any:
    """The sum of a vector's floats."""
    return _fold(builder, vector, builder.fadd)


@_instruction(lambda vector: vector.element)
def min_of(builder: Any, result: Any, vector: Any) -> Any:
    """The least of a vector's floats."""
    return _fold(builder, vector, lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


@_instruction(lambda vector: vector.element)
def max_of(builder: Any, result: Any, vector: Any) -> Any:
    """The greatest of a vector's floats."""
    return _fold(builder, vector, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


def _address(builder: Any, elements: Any, at: Any, vector_type: Any) -> Any:
    return builder.bitcast(builder.gep(elements, [at]), vector_type.as_pointer())


def _repeat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, WIDTH)(ir.Undefined), value, _INDEX(0))
    return _pick(builder, first, [0] * WIDTH)


def _pick(builder: Any, vector: Any, positions: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INDEX, len(positions)), positions))


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine a vector's halves until one float is left."""
    while half := vector.type.count // 2:
        vector = combine(_pick(builder, vector, list(range(half))), _pick(builder, vector, list(range(half, 2 * half))))
    return builder.extract_element(vector, _INDEX(0))
