use std::path::PathBuf;
use std::{fs, io};

use gauntlet_artifacts::{Key, Store, publish};
use sha2::{Digest, Sha256};

const FILE: &str = "patch.diff";

pub fn sha256(patch: &[u8]) -> String {
    hex::encode(Sha256::digest(patch))
}

/// Stores patches by their SHA-256, in their own section of the artifact store, so that they are never garbage
/// collected.
#[derive(Clone)]
pub struct PatchStore(Store);

impl PatchStore {
    pub fn new(artifacts: &Store) -> Self {
        Self(artifacts.section("patches"))
    }

    pub async fn put(&self, patch: Vec<u8>) -> io::Result<()> {
        let (store, key): (_, Key) = (self.0.clone(), sha256(&patch).parse().map_err(io::Error::other)?);
        let put = move || {
            publish(&store.path(&key), |folder| fs::write(folder.join(FILE), patch)).and_then(|_| store.share(&key))
        };
        tokio::task::spawn_blocking(put).await?
    }

    /// The patch's file on this machine.
    pub async fn fetch(&self, hash: &str) -> io::Result<PathBuf> {
        let file = self.0.fetch(&hash.parse().map_err(io::Error::other)?).await?.join(FILE);
        match sha256(&tokio::fs::read(&file).await?) == hash {
            true => Ok(file),
            false => Err(io::Error::other(format!("the stored patch {hash} is damaged"))),
        }
    }
}
