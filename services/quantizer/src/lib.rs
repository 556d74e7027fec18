//! Checkpoint in, content-addressed artifact out. It keeps no records: an artifact's presence is the record.

use std::path::PathBuf;
use std::sync::Arc;

use gauntlet_artifacts::{Published, Store};
use gauntlet_proto::v1::quantize_response::Event;
use gauntlet_proto::v1::quantizer_service_server::{QuantizerService, QuantizerServiceServer};
use gauntlet_proto::v1::{Artifact, Progress, QuantizeRequest, QuantizeResponse};
use gauntlet_quant::Recipe;
use gauntlet_source::Source;
use gauntlet_spine::Server;
use gauntlet_spine::streams::{Reporter, ResponseStream, with_progress};
use tonic::{Request, Response, Status};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Source(#[from] gauntlet_source::Error),
    #[error(transparent)]
    Quantize(#[from] gauntlet_quant::Error),
    #[error("{} already holds something other than this artifact", .0.display())]
    Occupied(PathBuf),
    #[error("the quantizer's task failed: {0}")]
    Task(#[from] tokio::task::JoinError),
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let transient = match &error {
            Error::Source(error) => error.is_transient(),
            Error::Quantize(error) => error.is_transient(),
            Error::Occupied(_) | Error::Task(_) => true,
        };
        if transient { Self::unavailable(error.to_string()) } else { Self::invalid_argument(error.to_string()) }
    }
}

#[derive(Clone)]
pub enum Destination {
    Store(Store),
    Folder(PathBuf),
}

/// Fetches and quantizes a model, unless the destination already has its artifact.
pub async fn quantize(
    request: QuantizeRequest,
    destination: Destination,
    reporter: Reporter,
) -> Result<Artifact, Error> {
    let profile = request.quantization.parse()?;
    let downloads = reporter.clone();
    let on_download = move |file: &str, done, total| downloads.report(Progress::download(file, done, total));
    let pinned = Some(request.revision.as_str()).filter(|revision| !revision.is_empty());
    let checkpoint = Source::parse(&request.model)?.fetch(pinned, Arc::new(on_download)).await?;

    let write = move || {
        reporter.report(Progress::items("hashing", 0, 0));
        let recipe = Recipe::new(checkpoint, profile)?;
        let folder = match destination {
            Destination::Store(store) => store.path(&recipe.key().parse().expect("a BLAKE3 hash is a key")),
            Destination::Folder(folder) => folder,
        };
        let progress = |done, total| reporter.report(Progress::items("quantizing", done, total));
        let published = gauntlet_artifacts::publish(&folder, |staging| recipe.write(staging, progress))?;
        let size_bytes = recipe.size_in(&folder).ok_or(Error::Occupied(folder))?;
        Ok(Artifact {
            key: recipe.key(),
            quantization: profile.to_string(),
            size_bytes,
            reused: published == Published::Existed,
        })
    };
    tokio::task::spawn_blocking(write).await?
}

pub fn server(store: Store) -> Server {
    Server::new("quantizer").grpc(QuantizerServiceServer::new(Quantizer(store)))
}

struct Quantizer(Store);

#[tonic::async_trait]
impl QuantizerService for Quantizer {
    type QuantizeStream = ResponseStream<QuantizeResponse>;

    async fn quantize(&self, request: Request<QuantizeRequest>) -> Result<Response<Self::QuantizeStream>, Status> {
        let destination = Destination::Store(self.0.clone());
        Ok(Response::new(with_progress(
            |progress| QuantizeResponse { event: Some(Event::Progress(progress)) },
            async |reporter| {
                let artifact = quantize(request.into_inner(), destination, reporter).await?;
                Ok(QuantizeResponse { event: Some(Event::Artifact(artifact)) })
            },
        )))
    }
}
