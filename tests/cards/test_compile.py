from tests.support.absent_gpu import built_for_an_h100


def test_kernels_build_for_an_h100_and_fit_its_shared_memory():
    assert {"_decode", "_prefill", "_grouped_gemm", "_sample"} <= built_for_an_h100("plain")
