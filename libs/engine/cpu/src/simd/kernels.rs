//! Chooses the instruction set at run time.

use std::fmt;
use std::str::FromStr;

#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub enum Kernels {
    #[cfg(target_arch = "x86_64")]
    Avx512Zen(avx512::Avx512<true, true>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(avx512::Avx512<true, false>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512<false, false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    Portable,
}

#[derive(Debug, thiserror::Error)]
#[error("this processor supports only these kernels: auto, {}", Kernels::available().iter().map(Kernels::to_string).collect::<Vec<_>>().join(", "))]
pub struct UnavailableKernels;

impl Kernels {
    /// Fastest first.
    pub fn available() -> Vec<Self> {
        let mut all = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            // Only AMD has SSE4a. Its cores have four vector pipes, of which two multiply, whereas Intel's have two in
            // all.
            all.extend(avx512::Avx512::detect().filter(|_| is_x86_feature_detected!("sse4a")).map(Self::Avx512Zen));
            all.extend(avx512::Avx512::detect().map(Self::Avx512Vnni));
            all.extend(avx512::Avx512::detect().map(Self::Avx512));
            all.extend(avx2::Avx2::detect().map(Self::Avx2));
        }
        all.push(Self::Portable);
        all
    }

    #[inline(always)]
    pub(crate) fn for_floats(self) -> Self {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Zen(simd) => Self::Avx512(simd.plain()),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(simd) => Self::Avx512(simd.plain()),
            other => other,
        }
    }
}

impl FromStr for Kernels {
    type Err = UnavailableKernels;

    fn from_str(name: &str) -> Result<Self, UnavailableKernels> {
        Self::available()
            .into_iter()
            .find(|kernels| name == "auto" || name == kernels.to_string())
            .ok_or(UnavailableKernels)
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Zen(_) => "avx512-zen",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            Self::Portable => "portable",
        })
    }
}

/// Compiles `$body` for each instruction set, and runs the one that `$kernels` names. The kinds of AVX-512 differ only in
/// their integer products, so they share one copy. Use [`dispatch_integers`] for a kernel that has those.
macro_rules! dispatch {
    ($kernels:expr, |$simd:ident| $body:expr) => {
        $crate::simd::dispatch_among!($kernels.for_floats(), [Avx512, Avx2], |$simd| $body)
    };
}

macro_rules! dispatch_integers {
    ($kernels:expr, |$simd:ident| $body:expr) => {
        $crate::simd::dispatch_among!($kernels, [Avx512Zen, Avx512Vnni, Avx512, Avx2], |$simd| $body)
    };
}

macro_rules! dispatch_among {
    ($kernels:expr, [$($variant:ident),*], |$simd:ident| $body:expr) => {
        match $kernels {
            $(
                #[cfg(target_arch = "x86_64")]
                $crate::Kernels::$variant($simd) => $crate::simd::Simd::enabled(
                    $simd,
                    #[inline(always)]
                    || $body,
                ),
            )*
            _ => {
                let $simd = $crate::simd::portable::Portable;
                $body
            }
        }
    };
}
pub(crate) use {dispatch, dispatch_among, dispatch_integers};
