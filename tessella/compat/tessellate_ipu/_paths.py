"""Upstream's submodules, and the names that each offers."""

from tessella.compat.tessellate_ipu._primitives import PRIMITIVES

_CORE = {
    "tile_array": """TileShardedArray check_tile_array_multi_slice tile_barrier tile_data_barrier
        tile_constant_replicated tile_constant_sharded tile_gather tile_put_replicated
        tile_put_sharded""",
    "tile_array_primitives": "tile_put_replicated_prim tile_put_sharded_prim",
    "tile_common_utils": """Base64Data IpuShapedArray IpuType from_ipu_type_to_numpy_dtype
        from_numpy_dtype_to_ipu_type""",
    "tile_interpreter": """create_ipu_tile_primitive declare_ipu_tile_primitive
        register_ipu_tile_primitive tile_map""",
    "tile_interpreter_hw_primitives": """hw_cycle_count_p ipu_cycle_count ipu_cycle_count_overhead
        ipu_hw_cycle_count""",
    "tile_interpreter_primitives": """IpuTileMapEquation IpuType from_numpy_dtype_to_ipu_type
        make_ipu_vertex_attributes make_ipu_vertex_constant_info make_ipu_vertex_in_info
        make_ipu_vertex_inout_info make_ipu_vertex_inputs make_ipu_vertex_io_info
        make_ipu_vertex_name_templated make_ipu_vertex_out_info make_ipu_vertex_outputs
        primitive_has_batching primitive_has_impl""",
    "tile_interpreter_vertex_utils": """make_ipu_vector1d_worker_offsets
        make_ipu_vector1d_worker_offsets_and_sizes make_num_elements_per_worker""",
}
_LAX = {
    "tile_lax_array": """fill fill_p tile_fill tile_sharded_identity bitcast_convert_type_p
        reshape_p""",
    "tile_lax_binary": " ".join(PRIMITIVES),
    "tile_lax_dot": """IpuConvPartial1x1Args IpuConvPartial1x1StaticArgs IpuConvVertexType
        ipuGetTransformedOutStride ipuReverseTransformedOutStride
        make_conv_partial1x1_attributes""",
    "tile_lax_reduce": "make_continuous_reduce_vertex_fullname",
    "tile_lax_small_dot": "rotation2d_p",
    "tile_lax_unary": "ipu_unary_primitive_translation make_unary1d_vertex_fullname tile_copy "
    + " ".join(PRIMITIVES),
    "tile_random": "tile_get_hw_seeds tile_random_normal tile_random_uniform tile_set_hw_seeds",
}
_LINALG = {
    "tile_linalg_hessenberg": """ipu_hessenberg ipu_hessenberg_iterations
        ipu_hessenberg_shard_inputs""",
    "tile_linalg_jacobi": """ipu_eigh ipu_jacobi_eigh jacobi_initial_rotation_set
        jacobi_next_rotation_set jacobi_sym_schur2_p jacobi_update_eigenvectors_p
        jacobi_update_first_step_p tile_sharded_pq_columns""",
    "tile_linalg_qr": """dot_product1d_p ipu_qr ipu_qr_iterations ipu_qr_shard_inputs
        make_ipu_vector1d_worker_offsets qr_correction_vector_p qr_householder_row_update_p""",
}
_LIB = {
    "pytessellate_ipu_core": """IpuVertexAttributeF32 IpuVertexAttributeI32 IpuVertexIOInfo
        IpuVertexIOType TileDataBarrierParams"""
}
UTILS = "DTypeLike IpuDevice IpuTargetType NDArray is_ipu_model"

PACKAGES = {"core": _CORE, "lax": _LAX, "linalg": _LINALG, "lib": _LIB}
"""Each package also offers the names of all its modules."""
