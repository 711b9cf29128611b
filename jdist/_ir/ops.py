"""What is known of ops by name, beside their rules. The passes read this table, and name no JAX op themselves."""

from typing import Any, NamedTuple


class Traits(NamedTuple):
    """
    Attributes:
        calls: the param that holds a jaxpr, which may stand in the op's place.
        collective: the kind of collective that it is, as `explain` names it.
        equalizes: whether all devices along its axes get the same result.
        opaque: whether it may give devices different results for the same operands.
        callback: whether it has effects on the host, which must happen once.
        view: whether it only reinterprets one operand, so that it costs nothing by itself and keeps zeros.
        reshapes: whether it is a view that leaves the bytes as they lie.
        identity: whether it leaves the block as it is, so that the compiler never sees it.
        in_place: if its result is its first operand with a part overwritten, the position of the update.
        selects: whether it reads only a part of its first operand.
        shifts: whether it moves elements by an offset, to where another thread of the same loop would compute them.
        stores: for a link, whether values wait in it from trip to trip, or from one pass to the other.
        stacks: for a link, whether it adds or takes a leading dim.
        fuses: whether XLA can compute it inside the loop of its user, with no buffer for its result.
        dear: whether XLA, on 16-bit floats, would rather keep its result for a backward pass than compute it again.
        draws: whether it makes random bits, each from its position.
        form: the kind of op that it is priced as, if its rule gives it FLOPs.
        steps: the instructions of the vector units that it takes for each element.
    """

    calls: str | None = None
    collective: str | None = None
    equalizes: bool = False
    opaque: bool = False
    callback: bool = False
    view: bool = False
    reshapes: bool = False
    identity: bool = False
    in_place: int = 0
    selects: bool = False
    shifts: bool = False
    stores: bool = False
    stacks: bool = False
    fuses: bool = True
    dear: bool = False
    draws: bool = False
    form: str = "vector"
    steps: int = 1


def _table(*rows: tuple[str, dict[str, Any]]) -> dict[str, Traits]:
    table: dict[str, Traits] = {}
    for names, traits in rows:
        for name in names.split():
            table[name] = table.get(name, _PLAIN)._replace(**traits)
    return table


_PLAIN = Traits()
_TABLE = _table(
    ("jit composite", {"calls": "jaxpr"}),
    ("closed_call call eval_jaxpr custom_jvp_call custom_vjp_call", {"calls": "call_jaxpr"}),
    ("custom_vmap_call", {"calls": "call"}),
    ("remat_opt", {"calls": "fwd_jaxpr"}),
    ("linear_call", {"calls": "callee"}),
    ("psum psum_invariant pmax pmin pbroadcast", {"collective": "all_reduce", "equalizes": True, "fuses": False}),
    ("all_gather all_gather_invariant", {"collective": "all_gather", "equalizes": True, "fuses": False}),
    ("reduce_scatter pmax_scatter pmin_scatter", {"collective": "reduce_scatter", "fuses": False}),
    ("all_to_all ragged_all_to_all", {"collective": "all_to_all", "fuses": False}),
    ("ppermute", {"collective": "permute", "fuses": False}),
    ("pure_callback ffi_call pallas_call", {"opaque": True}),
    ("debug_print debug_callback io_callback rng_uniform", {"callback": True}),
    ("broadcast_in_dim convert_element_type reshape squeeze transpose copy", {"view": True}),
    ("reshape squeeze", {"reshapes": True}),
    ("place to_local from_local stop_gradient note pvary name", {"view": True, "identity": True}),
    ("dynamic_update_slice", {"in_place": 1}),
    ("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max", {"in_place": 2}),
    ("dynamic_slice gather take slice", {"selects": True}),
    ("slice pad concatenate roll stencil", {"shifts": True}),
    ("xs ys hold", {"stores": True}),
    ("xs ys", {"stacks": True}),
    ("sort top_k cumsum cumprod cummax cummin cumlogsumexp gather take to_memory", {"fuses": False}),
    ("tanh", {"dear": True}),
    ("random_bits raw_bits", {"draws": True}),
    ("dot_general ring_dot sparse_dot scaled_dot scaled_matmul_wrapper", {"form": "product"}),
    ("ragged_dot_general", {"form": "grouped product"}),
    ("conv_general_dilated", {"form": "convolution"}),
    ("with_rule pallas_call attention attention_tangent dot_product_attention_fwd_wrapper", {"form": "kernel"}),
    ("attention_gradient dot_product_attention_bwd_wrapper", {"form": "kernel gradient"}),
    # A GPU has an eighth as many units for special functions. Threefry is 20 rounds of some 5 instructions.
    ("exp exp2 expm1 log log1p logistic tanh sqrt rsqrt div erf", {"steps": 8}),
    ("sin cos tan atan2 pow cbrt erfc erf_inv lgamma digamma", {"steps": 32}),
    ("random_bits threefry2x32", {"steps": 100}),
)


def traits_of(name: str) -> Traits:
    return _TABLE.get(name, _PLAIN)


def named_axes(name: str, params: Any) -> tuple[str, ...]:
    """The mesh axes of a `lax` collective, or of `axis_index`."""
    if not traits_of(name).collective and name != "axis_index":
        return ()
    axes = params.get("axis_name", params.get("axes"))
    return tuple(a for a in (axes if isinstance(axes, tuple) else (axes,)) if isinstance(a, str))
