"""A pass for the compiler, by which a matrix product adds its result to a sum itself.

A step on a GPU spends a third of its time reading and writing activations, and much of that on sums that have a pass
of their own.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.operators import define_operator

Node = Any  # a call in one of torch.fx's graphs


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add a @ b to the first columns of `total`. A GPU reads them while it multiplies, so the sum takes no time."""
    memory = total.untyped_storage().data_ptr()
    a, b = (x.clone() if x.untyped_storage().data_ptr() == memory else x for x in (a, b))  # as in x + x @ w
    columns = total.data.view(len(a), -1)[:, : b.size(1)]  # .data, as autograd must not see a saved tensor change
    if columns.dtype == a.dtype:
        columns.addmm_(a, b)
    elif columns.is_cuda:
        torch.addmm(columns, a, b, out_dtype=columns.dtype, out=columns)
    else:
        columns.add_(a @ b)


class Product(NamedTuple):
    a: Node
    b: Node
    transposed: bool


def insert(graph: Any, function: Any, *args: Any, **kwargs: Any) -> Node:
    """Add a call to a graph, with the shape of its result."""
    node = graph.call_function(function, args, kwargs)
    its_args, its_kwargs = torch.fx.map_arg((args, kwargs), lambda given: given.meta["val"])
    node.meta["val"] = function(*its_args, **its_kwargs)
    return node


def fills_first_columns(node: Node) -> bool:
    """Whether a node pads rows with zeros at their ends, as the gradient of u[..., :12] does."""
    if node.target is not torch.ops.aten.slice_scatter.default or len(node.args) != 5:
        return False
    background, _, dim, start, _ = node.args
    is_zero = background.target is torch.ops.aten.full.default and background.args[1] == 0
    return is_zero and dim in (-1, node.meta["val"].dim() - 1) and start == 0


def product_behind(node: Node) -> Product | None:
    """The matrix product that a node is, at most reshaped, transposed, padded or widened, if it has no other use."""
    aten = torch.ops.aten
    padded = fills_first_columns(node) and len(node.users) == 1
    if padded:
        node = node.args[1]
    shape = node.meta["val"].shape
    transposed = False
    while len(node.users) == 1:
        if node.target is aten.mm.default:
            has_our_rows = node.meta["val"].size(0 if transposed else 1) == shape[-1]
            return Product(node.args[0], node.args[1], transposed) if has_our_rows or not padded else None
        is_reshaped = node.target in (aten.view.default, aten.reshape.default) and not transposed
        is_widened = node.target is torch.ops.prims.convert_element_type.default and node.args[1] == torch.float32
        if node.target is aten.permute.default and list(node.args[1]) == [1, 0]:
            transposed = not transposed
        elif not (is_reshaped or is_widened):
            return None
        node = node.args[0]
    return None


def is_sum(node: Node) -> bool:
    """Of two tensors of one shape."""
    if node.target is not torch.ops.aten.add.Tensor or node.kwargs:
        return False
    terms = [getattr(term, "meta", {}).get("val") for term in node.args]
    return all(isinstance(x, Tensor) and x.shape == node.meta["val"].shape for x in terms)


def is_inner_sum(node: Node) -> bool:
    return is_sum(node) and len(node.users) == 1 and is_sum(next(iter(node.users)))


def terms_of(node: Node) -> list[Node]:
    terms = []
    for term in node.args:
        terms += terms_of(term) if is_inner_sum(term) else [term]
    return terms


def fuse_sum(graph: Any, node: Node) -> None:
    """Rewrite a sum of products as calls of add_product. Inductor then runs them in place, wherever that is safe."""
    aten = torch.ops.aten
    terms = terms_of(node)
    products = {term: product for term in terms if (product := product_behind(term))}
    others = [term for term in terms if term not in products]
    whole = [term for term in products if not fills_first_columns(term)]
    if len(set(terms)) < len(terms) or not products:
        return

    # A sum that no other kernel reads would have a pass of its own. Any other is taken by its reader, for one read.
    is_stored = any(
        user.op == "output" or user.target in (aten.copy_.default, torch.ops.higher_order.auto_functionalized_v2)
        for user in node.users
    )
    if is_stored and len(others) == 1:
        total = others.pop()
    elif len(products) > 1 and whole:
        total = whole[0]
        del products[total]
    else:
        return
    if not total.meta["val"].is_contiguous() or total.meta["val"].dtype != node.meta["val"].dtype:
        return

    for a, b, transposed in products.values():
        if transposed:
            a, b = insert(graph, aten.permute.default, b, [1, 0]), insert(graph, aten.permute.default, a, [1, 0])
        added = insert(
            graph,
            torch.ops.higher_order.auto_functionalized,
            torch.ops.slowrun.add_product.default,
            total=total,
            a=a,
            b=b,
        )
        total = insert(graph, operator.getitem, added, 1)
    for term in others:
        total = insert(graph, aten.add.Tensor, total, term)
    node.replace_all_uses_with(total)


@functools.cache
def fusing_pass() -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class FusingPass(CustomGraphPass):
        def __call__(self, graph: Any) -> None:
            for node in [node for node in graph.nodes if is_sum(node) and not is_inner_sum(node)]:
                with graph.inserting_before(node):
                    fuse_sum(graph, node)
            graph.eliminate_dead_code()

        def uuid(self) -> str:
            """The compiler's caches hold for one such value."""
            functions: list[Any] = [fuse_sum, product_behind, fills_first_columns, terms_of, is_sum, is_inner_sum]
            return hashlib.sha256("".join(map(inspect.getsource, functions)).encode()).hexdigest()

    define_operator("add_product", "Tensor(a!) total, Tensor a, Tensor b", add_product)
    return FusingPass()
