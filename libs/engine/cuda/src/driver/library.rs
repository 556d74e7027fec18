//! Loads NVRTC and cuBLASLt by their versioned names. A bare `libnvrtc.so` may belong to any toolkit that is installed.

use libloading::Library;

/// CUDA 12.4, in the driver's numbering of versions. It came with driver 550.
pub const LEAST_VERSION: i32 = 12_040;
const MAJOR_VERSIONS: [i32; 2] = [13, 12];

/// Declares a struct that holds a library's functions.
macro_rules! functions {
    ($table:ident { $(fn $name:ident($($argument:ty),* $(,)?) -> $result:ty;)* }) => {
        #[expect(non_snake_case, reason = "these are the library's own names")]
        struct $table {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            fn of(library: libloading::Library) -> Option<Self> {
                // SAFETY: each function has the type that the library's header gives it.
                let table = Self { $($name: *unsafe { library.get(stringify!($name)) }.ok()?,)* };
                // NVIDIA's libraries register handlers for the process's exit, so they must never be unloaded.
                std::mem::forget(library);
                Some(table)
            }
        }
    };
}
pub(super) use functions;

/// Yields each installed release of `lib{name}.so` that works with this version of the driver, newest first.
pub fn installed(name: &str, driver: i32) -> impl Iterator<Item = Library> {
    let majors = MAJOR_VERSIONS.into_iter().filter(move |&major| major <= driver / 1000);
    // SAFETY: NVIDIA's libraries are made to be loaded.
    majors.filter_map(move |major| unsafe { Library::new(format!("lib{name}.so.{major}")) }.ok())
}

/// Writes a version as in "12.4".
pub fn spelled(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}
