//! The heads of the reward models that the platform has trained. Nothing can make one again, so none is ever collected.

use std::io;

use gauntlet_artifacts::{Key, Store, publish};
use gauntlet_checkpoint::HEAD_FILE;
use gauntlet_hub::{Source, trained_name};

const SECTION: &str = "heads";

fn key(name: &str) -> Key {
    blake3::hash(name.as_bytes()).into()
}

/// Returns the model's name. This blocks.
pub fn add(store: &Store, file: &[u8]) -> io::Result<String> {
    let (heads, name) = (store.section(SECTION), trained_name(file));
    publish(&heads.path(&key(&name)), |folder| std::fs::write(folder.join(HEAD_FILE), file))?;
    heads.share(&key(&name)).map(|()| name)
}

pub async fn read(store: &Store, name: &str) -> Result<Vec<u8>, gauntlet_hub::Error> {
    let heads = store.section(SECTION);
    let file = async { tokio::fs::read(heads.hold(&key(name)).await?.folder.join(HEAD_FILE)).await };
    file.await.map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => gauntlet_hub::Error::Refused("this platform has trained no such model".into()),
        _ => gauntlet_hub::Error::Cache { folder: heads.path(&key(name)), cause },
    })
}

pub async fn source(store: &Store, name: &str) -> Result<Source, gauntlet_hub::Error> {
    Ok(Source::Trained(read(store, name).await?.into()))
}
