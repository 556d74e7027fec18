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
            "staged_product.cu",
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
    use rayon::prelude::*;

    use super::*;
    use crate::driver::Compiler;

    #[test]
    #[ignore = "needs NVRTC 12.4 and 13 on the library path"]
    fn every_kernel_compiles_for_every_target_and_keeps_to_its_registers() {
        let compilers =
            [12_040, 13_000].map(|driver| Compiler::for_driver(driver).unwrap_or_else(|error| panic!("{error}")));
        assert_eq!(compilers.each_ref().map(|compiler| compiler.version), [12_040, 13_000]);
        let targets = Vec::from_iter(compilers.iter().flat_map(|compiler| [80, 86, 89, 90].map(|it| (compiler, it))));
        targets.into_par_iter().for_each(|(compiler, capability)| {
            let log = compiler.compile(&source(), capability).unwrap_or_else(|error| panic!("{error}")).log;
            println!("{log}");
            assert!(!log.contains("warning"), "{log}");
            let kernels: Vec<_> = log.split("Function properties for ").skip(1).collect();
            assert_eq!(kernels.len(), 57, "{log}");
            for kernel in kernels {
                // The oldest compiler spills five registers of one kernel on sm_90.
                let stack =
                    kernel.split(" bytes stack frame").next().and_then(|it| it.rsplit(' ').next()?.parse::<u32>().ok());
                let allowed = if compiler.version < 13_000 { 24 } else { 0 };
                assert!(
                    stack.is_some_and(|bytes| bytes <= allowed),
                    "NVRTC {} for sm_{capability}: {kernel}",
                    compiler.version
                );
            }
        });
    }
}
