//! Artifacts are folders, named by a hash of what went into them. One appears whole or not at all.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{fmt, io};

/// 64 hexadecimal digits, and so never a way out of the store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key(String);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an artifact's key")]
pub struct InvalidKey(String);

impl std::str::FromStr for Key {
    type Err = InvalidKey;

    fn from_str(text: &str) -> Result<Self, InvalidKey> {
        let valid = text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        if valid { Ok(Self(text.to_owned())) } else { Err(InvalidKey(text.to_owned())) }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    /// The store inside a data folder.
    pub fn new(data: &Path) -> Self {
        Self { root: data.join("artifacts") }
    }

    pub fn path(&self, key: &Key) -> PathBuf {
        self.root.join(&key.0)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Published {
    Created,
    Existed,
}

/// Makes the folder `target` with `fill`, unless it already holds something. Concurrent callers, in any
/// process, do the work once, and what a killed one left behind is cleared by the next.
pub fn publish<E: From<io::Error>>(target: &Path, fill: impl FnOnce(&Path) -> Result<(), E>) -> Result<Published, E> {
    let target = std::path::absolute(target)?;
    let (Some(parent), Some(name)) = (target.parent(), target.file_name()) else {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "the path does not name a folder").into());
    };
    let is_filled = || fs::read_dir(&target).is_ok_and(|mut entries| entries.next().is_some());
    let staging = parent.join(format!(".{}.partial", name.display()));
    // The staging folder is its own lock. Whoever held it before may have renamed or removed it.
    let lock = loop {
        if is_filled() {
            return Ok(Published::Existed);
        }
        fs::create_dir_all(&staging)?;
        if let Some(lock) = lock_folder(&staging)? {
            break lock;
        }
    };
    if is_filled() {
        fs::remove_dir_all(&staging)?;
        return Ok(Published::Existed);
    }

    let result = (|| -> Result<(), E> {
        for entry in fs::read_dir(&staging)? {
            fs::remove_file(entry?.path())?;
        }
        fill(&staging)?;
        for entry in fs::read_dir(&staging)? {
            File::open(entry?.path())?.sync_all()?;
        }
        lock.sync_all()?;
        Ok(fs::rename(&staging, &target)?)
    })();
    if result.is_err() {
        fs::remove_dir_all(&staging)?;
    }
    result?;
    File::open(parent)?.sync_all()?;
    Ok(Published::Created)
}

/// Waits for the lock on `folder`. Gives nothing if the folder has moved meanwhile.
fn lock_folder(folder: &Path) -> io::Result<Option<File>> {
    use std::os::unix::fs::MetadataExt;
    let locked = File::open(folder).and_then(|lock| {
        lock.lock()?;
        Ok((lock.metadata()?.ino() == fs::metadata(folder)?.ino()).then_some(lock))
    });
    match locked {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write_one(folder: &Path) -> io::Result<()> {
        fs::write(folder.join("weights"), "whole")
    }

    fn names(folder: &Path) -> Vec<std::ffi::OsString> {
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name()).collect()
    }

    #[test]
    fn a_failed_write_leaves_nothing() {
        let root = tempfile::tempdir().unwrap();
        let result =
            publish(&root.path().join("a"), |folder| write_one(folder).and(Err(io::Error::other("disk full"))));
        assert_eq!(result.unwrap_err().to_string(), "disk full");
        assert!(names(root.path()).is_empty());
    }

    #[test]
    fn clears_what_a_killed_writer_left() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join(".a.partial")).unwrap();
        fs::write(root.path().join(".a.partial/stale"), "half").unwrap();
        assert_eq!(publish(&root.path().join("a"), write_one).unwrap(), Published::Created);
        assert_eq!(names(root.path()), ["a"]);
        assert_eq!(names(&root.path().join("a")), ["weights"]);
    }

    #[test]
    fn concurrent_callers_do_the_work_once() {
        let root = tempfile::tempdir().unwrap();
        let target = root.path().join("a");
        let created = std::thread::scope(|scope| {
            let callers: Vec<_> = (0..8).map(|_| scope.spawn(|| publish(&target, write_one).unwrap())).collect();
            callers.into_iter().map(|caller| caller.join().unwrap()).filter(|done| *done == Published::Created).count()
        });
        assert_eq!(created, 1);
        assert_eq!(names(root.path()), ["a"]);
    }

    #[test]
    fn a_key_cannot_be_a_path() {
        assert!("../secrets".parse::<Key>().is_err());
        assert!("0f".repeat(32).parse::<Key>().is_ok());
    }
}
