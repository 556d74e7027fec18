//! The kernels' source, which is part of the binary.

use crate::params;

macro_rules! files {
    ($($name:literal),*) => {
        concat!($("#line 1 \"", $name, "\"\n", include_str!(concat!("../kernels/", $name))),*)
    };
}

/// One translation unit, in which each file may use those before it.
pub fn source() -> String {
    params::declarations()
        + files!(
            "primitives.cuh",
            "common.cuh",
            "formats.cuh",
            "product.cu",
            "attention.cu",
            "sampler.cu",
            "routing.cu",
            "rows.cu",
            "experts.cu",
            "delta_net.cu",
            "lora.cu",
            "measure.cu"
        )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::compile;

    #[test]
    #[ignore = "needs NVRTC on the library path"]
    fn every_kernel_compiles_for_every_target_and_keeps_to_its_registers() {
        for capability in [80, 86, 89, 90] {
            let log = compile(&source(), capability).unwrap_or_else(|error| panic!("{error}")).log;
            println!("{log}");
            assert!(!log.contains("warning"), "{log}");
            let kernels: Vec<_> = log.split("Function properties for ").skip(1).collect();
            assert_eq!(kernels.len(), 45, "{log}");
            for kernel in kernels {
                let uses_no_stack = kernel.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads");
                assert!(uses_no_stack, "sm_{capability}: {kernel}");
            }
        }
    }
}
