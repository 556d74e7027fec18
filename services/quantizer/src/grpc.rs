use std::collections::HashSet;
use std::sync::Arc;
use std::time::SystemTime;

use futures::TryStreamExt;
use gauntlet_artifacts::{Key, Store};
use gauntlet_proto::v1::quantizer_service_server::{QuantizerService, QuantizerServiceServer};
use gauntlet_proto::v1::trainer_service_server::{TrainerService, TrainerServiceServer};
use gauntlet_proto::v1::*;
use gauntlet_spine::Server;
use gauntlet_spine::streams::{ResponseStream, with_progress};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Request, Response, Status, Streaming};

use crate::{Destination, Error, Jobs, heads, quantize, train};

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Compress(gauntlet_quantize::Error::Rejected { .. }) => Code::FailedPrecondition,
            Error::Source(error) | Error::Reference(_, error) if !error.is_transient() => Code::InvalidArgument,
            Error::Compress(error) if !error.is_transient() => Code::InvalidArgument,
            _ => Code::Unavailable,
        };
        Self::new(code, error.to_string())
    }
}

/// Where quantizations and trainings run.
#[derive(Clone)]
pub enum Worker {
    Here,
    /// In this process, which cancels the token after one of them so that it shuts down.
    Once(CancellationToken),
    Jobs(Arc<Jobs>),
}

pub fn server(store: Store) -> Server {
    server_with(store, Worker::Here)
}

pub fn server_with(store: Store, worker: Worker) -> Server {
    let quantizer = Arc::new(Quantizer { store, worker });
    Server::new("quantizer")
        .grpc(QuantizerServiceServer::from_arc(quantizer.clone()))
        .grpc(TrainerServiceServer::from_arc(quantizer))
}

struct Quantizer {
    store: Store,
    worker: Worker,
}

#[tonic::async_trait]
impl QuantizerService for Quantizer {
    type QuantizeStream = ResponseStream<QuantizeResponse>;
    type ReadArtifactStream = ResponseStream<FilePiece>;

    async fn quantize(&self, request: Request<QuantizeRequest>) -> Result<Response<Self::QuantizeStream>, Status> {
        let (destination, worker) = (Destination::Store(self.store.clone()), self.worker.clone());
        Ok(Response::new(with_progress(async |reporter| match worker {
            Worker::Here => Ok(quantize(request.into_inner(), destination, reporter).await?),
            Worker::Once(done) => {
                let _however_it_ends = done.drop_guard();
                Ok(quantize(request.into_inner(), destination, reporter).await?)
            }
            Worker::Jobs(jobs) => jobs.quantize(request.into_inner(), reporter).await,
        })))
    }

    async fn check_artifact(
        &self,
        request: Request<CheckArtifactRequest>,
    ) -> Result<Response<CheckArtifactResponse>, Status> {
        let key = request.get_ref().key.parse().map_err(|error| Status::invalid_argument(format!("key: {error}")))?;
        let intact = crate::check::is_intact(self.store.clone(), key).await;
        let intact = intact.map_err(|error| Status::unavailable(format!("cannot check the artifact: {error}")))?;
        Ok(Response::new(CheckArtifactResponse { intact }))
    }

    async fn read_artifact(
        &self,
        request: Request<ReadArtifactRequest>,
    ) -> Result<Response<Self::ReadArtifactStream>, Status> {
        crate::read::read_artifact(self.store.clone(), &request.get_ref().key).map(Response::new)
    }

    async fn get_trained_head(
        &self,
        request: Request<GetTrainedHeadRequest>,
    ) -> Result<Response<GetTrainedHeadResponse>, Status> {
        let file = heads::read(&self.store, &request.get_ref().name).await.map_err(Error::Source)?;
        Ok(Response::new(GetTrainedHeadResponse { file }))
    }

    async fn sweep_artifacts(
        &self,
        request: Request<SweepArtifactsRequest>,
    ) -> Result<Response<CollectedArtifacts>, Status> {
        let (SweepArtifactsRequest { keep, keep_since, dry_run }, store) = (request.into_inner(), self.store.clone());
        let since = keep_since.and_then(|since| SystemTime::try_from(since).ok());
        let since = since.ok_or_else(|| Status::invalid_argument("keep_since: must be a time"))?;
        let keep: HashSet<_> = keep.into_iter().collect();
        let sweep = move || store.collect(dry_run, |key, wanted| wanted < since && !keep.contains(&key.to_string()));
        let collected = tokio::task::spawn_blocking(sweep).await.map_err(Error::from)?;
        let collected = collected.map_err(|error| Status::unavailable(format!("cannot delete artifacts: {error}")))?;
        let keys = collected.keys.iter().map(Key::to_string).collect();
        Ok(Response::new(CollectedArtifacts { keys, freed_bytes: collected.bytes, kept: collected.kept as u32 }))
    }
}

#[tonic::async_trait]
impl TrainerService for Quantizer {
    type TrainRewardStream = ResponseStream<TrainRewardResponse>;

    async fn train_reward(
        &self,
        request: Request<Streaming<TrainRewardRequest>>,
    ) -> Result<Response<Self::TrainRewardStream>, Status> {
        let (pairs, store, worker) =
            (request.into_inner().try_collect().await?, self.store.clone(), self.worker.clone());
        Ok(Response::new(with_progress(async |reporter| match worker {
            Worker::Here => train::reward(pairs, store, reporter).await,
            Worker::Once(done) => {
                let _however_it_ends = done.drop_guard();
                train::reward(pairs, store, reporter).await
            }
            Worker::Jobs(jobs) => jobs.train(pairs, reporter).await,
        })))
    }
}
