//! Makes glibc return freed memory to the system. Otherwise a service stays at its peak size.
//!
//! Of the allocators on crates.io, only jemalloc does this while a process is idle, and it is a large C library to build.

/// Trims every few seconds, and unmaps large blocks as soon as they are freed. This suits a process that mostly waits.
pub fn give_back_what_is_freed() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::unmap_large_blocks();
    give_back_now_and_then();
}

/// Only trims. This suits a process that computes at times, and is then faster if it can reuse its large buffers.
pub fn give_back_now_and_then() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::keep_trimming();
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod glibc {
    use std::ffi::c_int;
    use std::time::Duration;

    const M_MMAP_THRESHOLD: c_int = -3;
    const OWN_MAPPING_BYTES: c_int = 1 << 20;
    const INTERVAL: Duration = Duration::from_secs(5);

    // SAFETY: both take only numbers, and hold the allocator's own locks.
    #[allow(unsafe_code)]
    unsafe extern "C" {
        safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
        safe fn malloc_trim(spare: usize) -> c_int;
    }

    pub fn unmap_large_blocks() {
        // Unless it is set, the threshold grows to the largest block yet, and each heap keeps twice that in reserve.
        mallopt(M_MMAP_THRESHOLD, OWN_MAPPING_BYTES);
    }

    pub fn keep_trimming() {
        std::thread::spawn(|| {
            loop {
                std::thread::sleep(INTERVAL);
                malloc_trim(0);
            }
        });
    }
}
