//! Uses a store's folder as a local cache of the bucket. Without a bucket, nothing is transferred or evicted.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::bucket::Index;
use crate::files::{try_lock_folder, unless_absent};
use crate::{Key, Store, publish};

/// A guard that keeps every process from evicting an artifact from the cache, until it is dropped.
pub struct Held {
    pub folder: PathBuf,
    _lock: File,
}

impl Store {
    /// Fetches an artifact and pins it in the cache, even if the cache is then over its limit.
    pub async fn hold(&self, key: &Key) -> io::Result<Held> {
        loop {
            let folder = self.fetch(key).await?;
            let lock = move || {
                let lock = File::open(&folder)?;
                lock.lock_shared()?;
                let is_still_there = lock.metadata()?.ino() == fs::metadata(&folder)?.ino();
                Ok(is_still_there.then_some(Held { folder, _lock: lock }))
            };
            // Another fetch may have evicted it before it was locked.
            if let Some(held) = unless_absent(tokio::task::spawn_blocking(lock).await?)?.flatten() {
                return Ok(held);
            }
        }
    }

    /// Returns the artifact's folder on this machine, and downloads it first if need be.
    pub async fn fetch(&self, key: &Key) -> io::Result<PathBuf> {
        let (store, key) = (self.clone(), key.clone());
        let fetch = move || {
            let restored = store.restore(&key);
            // Use the local copy even if the bucket is down. A replica verifies it against its manifest anyway.
            if store.touch(&key)? {
                return Ok(store.path(&key));
            }
            restored.and(Err(io::Error::new(
                io::ErrorKind::NotFound,
                format!("the artifact {key} is missing from the store, or damaged"),
            )))
        };
        tokio::task::spawn_blocking(fetch).await?
    }

    /// Makes this machine's copy the same as the bucket's, if the bucket has an intact one. This blocks.
    pub fn restore(&self, key: &Key) -> io::Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let Some(index) = remote.bucket.index(key)? else { return Ok(()) };
        match unless_absent(Index::of(&self.path(key)))? {
            Some(cached) if cached == index => return Ok(()),
            Some(_) => self.remove(key)?,
            None => {}
        }
        let download = |folder: &_| match remote.bucket.download(key, &index, folder)? {
            true => Ok(()),
            false => Err(io::Error::from(io::ErrorKind::NotFound)),
        };
        if unless_absent(publish(&self.path(key), download))?.is_none() {
            tracing::warn!(%key, "the artifact is damaged in the bucket, and has to be made again");
        }
        self.shrink(remote.cache_bytes, key)
    }

    /// Uploads this machine's copy to the bucket. This blocks.
    pub fn share(&self, key: &Key) -> io::Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        remote.bucket.upload(key, &self.path(key))?;
        self.shrink(remote.cache_bytes, key)
    }

    /// Evicts the least recently used artifacts until the cache fits in `limit`. `wanted` and any that are [`Held`]
    /// stay.
    fn shrink(&self, limit: u64, wanted: &Key) -> io::Result<()> {
        let mut cached = Vec::new();
        let note = |key: &Key, time| {
            cached.push((time, key.clone()));
            true
        };
        let mut bytes = self.collect_here(true, note)?.bytes;
        cached.sort();
        for (_, key) in cached.iter().filter(|(_, key)| key != wanted) {
            if bytes <= limit {
                break;
            }
            let Some(_alone) = try_lock_folder(&self.path(key))? else { continue };
            bytes = bytes.saturating_sub(self.collect_here(false, |other, _| other == key)?.bytes);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use object_store::ObjectStoreExt;
    use object_store::aws::AmazonS3Builder;

    use super::*;
    use crate::bucket::Bucket;

    fn settings() -> AmazonS3Builder {
        let [endpoint, secret] =
            ["S3", "S3_SECRET"].map(|name| std::env::var(format!("GAUNTLET_TEST_{name}")).unwrap());
        let settings = AmazonS3Builder::new().with_endpoint(endpoint).with_allow_http(true);
        settings.with_access_key_id("gauntlet").with_secret_access_key(secret).with_bucket_name("gauntlet")
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs MinIO: use infra/scripts/with-servers"]
    async fn an_artifact_reaches_another_machine_whole_and_damage_is_found_on_either_side() {
        let (root, objects) = (tempfile::tempdir().unwrap(), settings().build().unwrap());
        let prefix = root.path().file_name().unwrap().display().to_string();
        let machine = |name: &str| {
            let bucket = Bucket::new(&format!("s3://gauntlet/{prefix}"), settings()).unwrap();
            Store::new(&root.path().join(name)).caching(bucket, 1 << 20)
        };
        let (maker, user) = (machine("maker"), machine("user"));
        let [large, small] = ["a", "b"].map(|digit| digit.repeat(64).parse::<Key>().unwrap());
        let weights = Vec::from_iter((0..20_000_001_u32).map(|place| (place % 251) as u8));
        let make = |key: &Key, bytes: &[u8]| {
            publish(&maker.path(key), |folder| fs::write(folder.join("weights"), bytes)).unwrap();
            tokio::task::block_in_place(|| maker.share(key)).unwrap();
        };
        let fetch = async |key| fs::read(user.fetch(key).await?.join("weights"));

        make(&large, &weights);
        let object = format!("{prefix}/{large}/{}", blake3::hash(&weights)).into();
        assert!(objects.head(&object).await.unwrap().e_tag.unwrap().contains("-3"), "it went in three parts");
        assert!(fetch(&large).await.unwrap() == weights);

        fs::write(user.path(&large).join("weights"), "rot").unwrap();
        assert!(fetch(&large).await.unwrap() == weights);

        make(&small, b"small");
        assert_eq!(fetch(&small).await.unwrap(), b"small");
        assert!(!user.path(&large).exists(), "the cache is over its limit");

        let pair = [user.hold(&large).await.unwrap(), user.hold(&small).await.unwrap()];
        assert_eq!(fetch(&large).await.unwrap().len(), weights.len());
        assert!(pair.iter().all(|held| held.folder.join("weights").exists()), "a model evicted its reward model");
        drop(pair);
        user.remove(&large).unwrap();

        objects.put(&object, "rot".into()).await.unwrap();
        assert!(fetch(&large).await.unwrap_err().to_string().contains("damaged"));
        assert!(!user.want(&large).await.unwrap());
        make(&large, &weights);
        assert!(user.want(&large).await.unwrap());
        assert_eq!(user.size(&large).await.unwrap(), Some(weights.len() as u64));
        maker.note(&small, b"note".into()).await.unwrap();
        assert!(fetch(&large).await.unwrap() == weights);

        let collected = tokio::task::block_in_place(|| maker.collect(false, |key, _| *key == small)).unwrap();
        assert_eq!((collected.keys, collected.kept), (vec![small.clone()], 1));
        assert!(fetch(&small).await.is_err());
        assert_eq!(user.read_note(&small).await.unwrap().unwrap(), b"note");
    }
}
