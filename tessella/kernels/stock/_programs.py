"""The launches of a stock kernel."""

from tessella.kernels.stock import _attention, _matmul, _row_passes, _sampling, _streams
from tessella.kernels.stock._ipu import ipu_program
from tessella.kernels.stock._request import StockRequest
from tessella.sim._program import Program


def stock_programs(request: StockRequest) -> list[Program]:
    if request.device.family == "ipu":
        return [ipu_program(request)]
    match request.name:
        case "matmul" if request.operands[1].in_banks and not request.multicasts:
            return [_matmul.dram_sharded_program(request)]
        case "matmul":
            return [_matmul.multicast_program(request)]
        case "softmax":
            return [_row_passes.rows_program(request, _row_passes.SOFTMAX)]
        case "rope":
            return [_row_passes.rows_program(request, _row_passes.ROPE)]
        case "attention":
            return [_attention.attention_program(request)]
        case "argmax" | "top_k":
            return [_sampling.sampling_program(request)]
        case "reduce":
            return _streams.reduction_programs(request)
        case "transpose":
            return [_streams.transpose_program(request)]
    return [_streams.elementwise_program(request)]
