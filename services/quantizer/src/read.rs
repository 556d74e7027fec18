//! Streams an artifact's files.

use std::io::{self, ErrorKind};

use async_stream::try_stream;
use futures::{Stream, TryStreamExt};
use gauntlet_artifacts::{Key, Store};
use gauntlet_checkpoint::file_names;
use gauntlet_proto::v1::FilePiece;
use gauntlet_spine::streams::ResponseStream;
use tokio::fs::File;
use tokio::io::AsyncReadExt;
use tonic::Status;

const PIECE_BYTES: u64 = 1 << 20;

pub fn read_artifact(store: Store, key: &str) -> Result<ResponseStream<FilePiece>, Status> {
    let key = key.parse().map_err(|error| Status::invalid_argument(format!("key: {error}")))?;
    Ok(Box::pin(pieces(store, key).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            Status::not_found("its artifact is no longer in the store: `gauntlet redeploy` makes it again")
        }
        _ => Status::unavailable(format!("cannot read the artifact: {error}")),
    })))
}

fn pieces(store: Store, key: Key) -> impl Stream<Item = io::Result<FilePiece>> {
    try_stream! {
        let held = store.hold(&key).await?;
        for name in file_names(&held.folder).map_err(io::Error::other)? {
            let mut file = File::open(held.folder.join(&name)).await?;
            let file_bytes = file.metadata().await?.len();
            // An empty file gets one piece too.
            for start in (0..file_bytes.max(1)).step_by(PIECE_BYTES as usize) {
                let mut data = vec![0; (file_bytes - start).min(PIECE_BYTES) as usize];
                file.read_exact(&mut data).await?;
                yield FilePiece { file: name.clone(), data, file_bytes };
            }
        }
    }
}
