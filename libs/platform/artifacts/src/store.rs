//! The artifacts of a data folder, by key.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use crate::bucket::Bucket;
use crate::files::{try_lock_folder, unless_absent};
use crate::publish::STAGING_SUFFIX;
use crate::{Collected, Key};

#[derive(Clone)]
pub struct Store {
    root: PathBuf,
    pub(crate) remote: Option<Arc<Remote>>,
}

/// The bucket behind a store, and the size limit of its local cache.
pub struct Remote {
    pub bucket: Bucket,
    pub cache_bytes: u64,
}

impl Store {
    /// The store inside a data folder.
    pub fn new(data: &Path) -> Self {
        Self { root: data.join("artifacts"), remote: None }
    }

    /// A separate store beside this one, in the same bucket. This store's garbage collection does not touch it.
    pub fn section(&self, name: &str) -> Self {
        let remote =
            self.remote.as_ref().map(|remote| Arc::new(Remote { bucket: remote.bucket.section(name), ..**remote }));
        Self { root: self.folder_beside(name), remote }
    }

    pub fn folder_beside(&self, name: &str) -> PathBuf {
        self.root.with_file_name(name)
    }

    pub(crate) fn caching(self, bucket: Bucket, cache_bytes: u64) -> Self {
        Self { remote: Some(Arc::new(Remote { bucket, cache_bytes })), ..self }
    }

    pub fn path(&self, key: &Key) -> PathBuf {
        self.root.join(key.to_string())
    }

    /// Marks the local copy as recently used, and returns whether it exists.
    pub fn touch(&self, key: &Key) -> io::Result<bool> {
        Ok(unless_absent(File::open(self.path(key)).and_then(|folder| folder.set_modified(SystemTime::now())))?
            .is_some())
    }

    /// Renames before deleting, so readers never see a partial artifact. The new name is that of a staging folder, so
    /// garbage collection finishes a deletion that was interrupted.
    pub fn remove(&self, key: &Key) -> io::Result<()> {
        let grave = self.root.join(format!(".{key}.removed{STAGING_SUFFIX}"));
        unless_absent(fs::remove_dir_all(&grave))?;
        unless_absent(fs::rename(self.path(key), &grave).and_then(|()| fs::remove_dir_all(&grave))).map(drop)
    }

    /// Garbage collection: removes each artifact for which `unused(key, time of last use)` is true, and the staging
    /// folders of writers that died.
    pub fn collect(&self, dry_run: bool, unused: impl Fn(&Key, SystemTime) -> bool) -> io::Result<Collected> {
        let here = self.collect_here(dry_run, &unused)?;
        self.remote.as_ref().map_or(Ok(here), |remote| remote.bucket.collect(dry_run, &unused))
    }

    pub(crate) fn collect_here(
        &self,
        dry_run: bool,
        mut unused: impl FnMut(&Key, SystemTime) -> bool,
    ) -> io::Result<Collected> {
        let mut collected = Collected::default();
        for entry in unless_absent(fs::read_dir(&self.root))?.into_iter().flatten() {
            let path = entry?.path();
            unless_absent(self.collect_one(&path, dry_run, &mut unused, &mut collected))?;
        }
        Ok(collected)
    }

    fn collect_one(
        &self,
        path: &Path,
        dry_run: bool,
        unused: impl FnOnce(&Key, SystemTime) -> bool,
        collected: &mut Collected,
    ) -> io::Result<()> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let size = || fs::read_dir(path)?.map(|file| Ok(file?.metadata()?.len())).sum::<io::Result<u64>>();
        if let Ok(key) = name.parse() {
            if !unused(&key, fs::metadata(path)?.modified()?) {
                collected.kept += 1;
                return Ok(());
            }
            collected.bytes += size()?;
            if !dry_run {
                self.remove(&key)?;
            }
            collected.keys.push(key);
        } else if name.ends_with(STAGING_SUFFIX)
            && let Some(_lock) = try_lock_folder(path)?
        {
            collected.bytes += size()?;
            if !dry_run {
                fs::remove_dir_all(path)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::publish;

    #[test]
    fn collects_unused_artifacts_and_dead_writers_leavings_but_not_work_in_hand() {
        let data = tempfile::tempdir().unwrap();
        let store = Store::new(data.path());
        let [used, unused, busy] = ["a", "b", "c"].map(|digit| digit.repeat(64).parse::<Key>().unwrap());
        let write = |folder: &Path| fs::write(folder.join("weights"), "12345");
        for path in [store.path(&used), store.path(&unused), store.root.join(".dead.partial")] {
            publish(&path, write).unwrap();
        }
        let while_writing = |folder: &Path| {
            write(folder)?;
            for dry_run in [true, false] {
                let Collected { keys, bytes, kept } = store.collect(dry_run, |key, _| *key != used)?;
                assert_eq!((keys, bytes, kept), (vec![unused.clone()], 10, 1));
            }
            Ok::<_, io::Error>(())
        };
        publish(&store.path(&busy), while_writing).unwrap();
        assert_eq!([used, unused, busy].map(|key| store.touch(&key).unwrap()), [true, false, true]);
        assert_eq!(fs::read_dir(&store.root).unwrap().count(), 2);
    }
}
