//! Patches to a pinned git commit: where they are kept, what they touch, and whether two are the same.

mod fingerprint;
mod repository;
mod store;
mod surface;

pub use fingerprint::fingerprint;
pub use repository::{Change, Error, Repository, apply_to_tree};
pub use store::{PatchStore, sha256};
pub use surface::Surface;

pub const MAX_PATCH_BYTES: usize = 5 << 20;

/// For a patch that does not apply, guesses what went wrong when it was saved.
pub fn likely_mistake(patch: &[u8]) -> Option<&'static str> {
    let has = |bytes: &[u8]| patch.windows(bytes.len()).any(|window| window == bytes);
    let mistakes = [
        (patch.starts_with(b"\xff\xfe") || patch.starts_with(b"\xfe\xff"), "it is saved as UTF-16"),
        (has(b"\x1b["), "it has a terminal's colours"),
        (patch.split(|&byte| byte == b'\n').next().is_some_and(|line| line.ends_with(b"\r")), "its lines end in CRLF"),
        (has(b"\nBinary files "), "it changes a binary file, which no patch may"),
        (!has(b"+++ b/") && !has(b"diff --git a/"), "it names no file as a/PATH and b/PATH"),
    ];
    mistakes.into_iter().find_map(|(is_made, mistake)| is_made.then_some(mistake))
}
