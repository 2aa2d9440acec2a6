"""Functions of jax.numpy that compute no numbers of their own."""


def _because(reason: str, names: str) -> dict[str, str]:
    return dict.fromkeys((f"jnp.{name}" for name in names.split()), reason)


OPS = ()
SAME_AS = {
    "jnp.broadcast_to": "broadcast_in_dim",
    "jnp.concat": "concatenate",
    "jnp.concatenate": "concatenate",
    "jnp.expand_dims": "expand_dims",
    "jnp.flip": "rev",
    "jnp.full": "full",
    "jnp.full_like": "full_like",
    "jnp.permute_dims": "transpose",
    "jnp.reshape": "reshape",
    "jnp.squeeze": "squeeze",
    "jnp.stack": "stack",
    "jnp.transpose": "transpose",
    "jnp.unstack": "unstack",
}
EXCLUDED = {
    **_because(
        "it only reshapes, or reorders axes",
        "atleast_1d atleast_2d atleast_3d broadcast_arrays fliplr flipud ix_ matrix_transpose moveaxis "
        "ravel rollaxis swapaxes",
    ),
    **_because("it is jnp.concatenate after a reshape", "block column_stack dstack hstack vstack"),
    **_because("it is jnp.split along a fixed axis", "dsplit hsplit vsplit"),
    **_because("it fills an array with a constant", "empty empty_like ones ones_like zeros zeros_like"),
    **_because("it is a square jnp.eye", "identity"),
    **_because(
        "it only lists the indices of a diagonal or a mask",
        "diag_indices diag_indices_from mask_indices tril_indices_from triu_indices_from",
    ),
    **_because("its shape depends on its values, so it cannot be compiled", "trim_zeros"),
    **_because(
        "it only makes an array of given values", "array asarray copy from_dlpack frombuffer fromiter"
    ),
    **_because(
        "it reads, writes or prints arrays",
        "array_repr array_str fromfile fromstring get_printoptions load printoptions save savez "
        "set_printoptions",
    ),
    **_because(
        "it answers a question about dtypes or shapes",
        "broadcast_shapes can_cast iscomplexobj isdtype isrealobj isscalar issubdtype iterable ndim "
        "promote_types result_type shape size",
    ),
    **_because(
        "it only applies a function of the caller's",
        "apply_along_axis apply_over_axes fromfunction frompyfunc vectorize",
    ),
}
