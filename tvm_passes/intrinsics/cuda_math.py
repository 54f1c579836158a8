"""The CUDA source of the math functions that we supply, and of the option `exact_math`."""

from tvm_passes.intrinsics.cuda_helpers import C_TYPES, HELPERS, define, either, instruction

_HALVES = [("float16", "half"), ("bfloat16", "bfloat16")]

# These give the same bits as TVM's 1 / (1 + exp(-x)). The divisor is at least 1, and for each such
# 16-bit float the hardware's reciprocal rounds as the exact one does. In bfloat16 the divisor is
# scaled by a quarter, so that its reciprocal is not subnormal.
define(
    "half",
    "sigmoid_float16",
    "half x",
    "return __float2half_rn(@rcp(__half2float(__float2half_rn(1.0f) + hexp(-x))));",
)
define(
    "nv_bfloat16",
    "sigmoid_bfloat16",
    "nv_bfloat16 x",
    """
    nv_bfloat16 power = __float2bfloat16_rn(expf(-__bfloat162float(x)));
    float b = __bfloat162float(__float2bfloat16_rn(1.0f) + power);
    return __float2bfloat16_rn(@multiply_float32(0.25f, @rcp(0.25f * b)));
    """,
)

# Fast math computes a power as exp2(y * log2(x)), and so only of a positive x.
define(
    "float",
    "signed_power_float32",
    "float x, float y",
    """
    float size = fabsf(x), r = y == 0 || size == 1 ? 1.0f : powf(size, y);
    bool whole = truncf(y) == y, odd = whole && truncf(0.5f * y) != 0.5f * y;
    if (!whole && x < 0 && size <= 0x1.fffffep127f) return @from_bits32(0x7fffffffu);
    return odd ? copysignf(r, x) : r;
    """,
)

# Floored division as Python and NumPy define it. `fmod` is exact.


def _define_floored(c: str, suffix: str, f: str) -> None:
    body = f"""
    {c} r = fmod{f}(a, b);
    return r == 0 ? copysign{f}(0.0{f}, b) : (r < 0) != (b < 0) ? r + b : r;
    """
    define(c, f"floor_mod_{suffix}", f"{c} a, {c} b", body)
    body = f"""
    {c} r = fmod{f}(a, b), q = (a - r) / b - (r != 0 && (r < 0) != (b < 0)), whole = floor{f}(q);
    if (b == 0) return a / b;
    return q == 0 ? copysign{f}(0.0{f}, a / b) : whole + (q - whole > 0.5f);
    """
    define(c, f"floor_divide_{suffix}", f"{c} a, {c} b", body)


_define_floored("float", "float32", "f")
_define_floored("double", "float64", "")
for _dtype, _stem in _HALVES:
    _c = C_TYPES[_dtype]
    for _name in ("floor_mod", "floor_divide"):
        _wide = f"@{_name}_float32(__{_stem}2float(a), __{_stem}2float(b))"
        define(_c, f"{_name}_{_dtype}", f"{_c} a, {_c} b", f"return __float2{_stem}_rn({_wide});")


def _define_next_after(name: str, c: str, word: str) -> None:
    """Steps the bits as an integer, since the floats of one sign are in the order of their bits."""
    body = f"""
    {word} x, y, sign = 1u << (8 * sizeof(x) - 1);
    memcpy(&x, &a, sizeof(x));
    memcpy(&y, &b, sizeof(y));
    if (a != a || b != b) return a + b;
    if (x == y || ((x | y) & ~sign) == 0) return b;
    x = (x & ~sign) == 0 ? (y & sign) | 1 : ((x ^ y) & sign) == 0 && x < y ? x + 1 : x - 1;
    memcpy(&a, &x, sizeof(x));
    return a;
    """
    define(c, name, f"{c} a, {c} b", body)


for _dtype, _ in _HALVES:
    _define_next_after(f"next_after_{_dtype}", C_TYPES[_dtype], "unsigned short")

# exact_math. With no rounding mode, a product and a sum may still be fused.

IEEE_NAMES: list[str] = []


def _ieee(name: str, source: str = "float32") -> str:
    IEEE_NAMES.append(name)
    return f"ieee_{name}_{source}"


for _name, _ptx, _operands, _model in [
    ("add", "add.f32", "ab", "a + b"),
    ("sub", "sub.f32", "ab", "a - b"),
    ("mul", "mul.f32", "ab", "a * b"),
    ("div", "div.rn.f32", "ab", "a / b"),
    ("min", "min.f32", "ab", "__builtin_fminf(a, b)"),
    ("max", "max.f32", "ab", "__builtin_fmaxf(a, b)"),
    ("fma", "fma.rn.f32", "abc", "__builtin_fmaf(a, b, c)"),
    ("sqrt", "sqrt.rn.f32", "x", "__builtin_sqrtf(x)"),
    ("fabs", "abs.f32", "x", "__builtin_fabsf(x)"),
    ("floor", "cvt.rmi.f32.f32", "x", "__builtin_floorf(x)"),
    ("ceil", "cvt.rpi.f32.f32", "x", "__builtin_ceilf(x)"),
]:
    instruction(_ieee(_name), _ptx, _operands, f"return {_model};")

for _name, _ptx, _model in [
    *(("lt", "lt", "<"), ("le", "le", "<="), ("gt", "gt", ">")),
    *(("ge", "ge", ">="), ("eq", "eq", "=="), ("ne", "neu", "!=")),
]:
    _device = f"""
    int r;
    asm("set.{_ptx}.s32.f32 %0, %1, %2;" : "=r"(r) : "f"(a), "f"(b));
    return r;
    """
    define("int", _ieee(_name), "float a, float b", either(_device, f"return a {_model} b;"))

for _name, _to, _from, _ptx in [
    ("widen", "float64", "float32", "cvt.f64.f32"),
    ("narrow", "float32", "float64", "cvt.rn.f32.f64"),
]:
    _c, _out, _in = C_TYPES[_to], C_TYPES[_to][0], C_TYPES[_from][0]
    _device = f'{_c} r;\nasm("{_ptx} %0, %1;" : "={_out}"(r) : "{_in}"(x));\nreturn r;'
    define(_c, _ieee(_name, _from), f"{C_TYPES[_from]} x", either(_device, "return x;"))

for _n, _product in [(2, "square"), (3, "@M(square, x)"), (4, "@M(square, square)")]:
    _body = f"float square = @M(x, x);\nreturn {_product};".replace("@M", "@ieee_mul_float32")
    define("float", _ieee(f"power{_n}"), "float x", _body)

_define_next_after(_ieee("nextafter"), "float", "unsigned")


def _in_float64(function: str, operands: str) -> str:
    wide = ", ".join(f"@ieee_widen_float32({x})" for x in operands)
    return f"@ieee_narrow_float64({function}({wide}))"


for _name, _function in [
    ("fmod", "fmod"),
    ("floor_mod", "@floor_mod_float64"),
    ("floor_divide", "@floor_divide_float64"),
]:
    define("float", _ieee(_name), "float a, float b", f"return {_in_float64(_function, 'ab')};")
_body = "return @ieee_narrow_float64(ldexp(@ieee_widen_float32(x), @saturate_float32_int32(n)));"
define("float", _ieee("ldexp"), "float x, float n", _body)

define("bool", "is_subnormal", "float x", "return (@bits32(x) & 0x7fffffffu) - 1 < 0x7fffffu;")


def _define_function(name: str, operands: str) -> None:
    """Fast math replaces `expf`, but not the accurate function under its name in libdevice.

    That still flushes subnormals, so where one may be involved, float64 computes the result.
    """
    helper, parameters = _ieee(name), ", ".join(f"float {x}" for x in operands)
    rare, listed = f"rare_{name}", ", ".join(operands)
    define("float", rare, parameters, f"return {_in_float64(name, operands)};")
    HELPERS[rare] = HELPERS[rare].replace("__forceinline__", "__attribute__((noinline))")
    tiny = " || ".join(f"@is_subnormal({x})" for x in operands)
    body = f"""
    float r = __nv_{name}f({listed});
    bool flushed = {tiny} || (fabsf(r) < 0x1p-126f && @bits32({operands[0]}) << 1 != 0);
    return flushed ? @{rare}({listed}) : r;
    """
    define("float", helper, parameters, either(body, f"return @{rare}({listed});"))
    declaration = f'extern "C" __device__ float __nv_{name}f({parameters});\n'
    HELPERS[helper] = declaration + HELPERS[helper]


for _name in (
    *("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "rsqrt", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
):
    _define_function(_name, "x")
for _name in ("pow", "atan2", "hypot"):
    _define_function(_name, "xy")
