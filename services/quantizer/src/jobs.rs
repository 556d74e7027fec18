//! Runs each quantization or training in a Kubernetes Job, whose pod is a quantizer that answers a single call.
//!
//! The call is forwarded to the pod, so its progress, its artifact and its errors are those of any other quantizer.

use gauntlet_artifacts::{Key, Store};
use gauntlet_hub::{Found, Inspected, Source};
use gauntlet_proto::v1::*;
use gauntlet_spine::client::{self, Channel};
use gauntlet_spine::replicas::Replicas;
use gauntlet_spine::streams::Reporter;
use prost::Message;
use tonic::Status;

use crate::{Error, train};

/// An allowance for a pair's text, and the hidden states of its replies and of the spoiled ones.
const BYTES_FOR_EACH_PAIR: u64 = 128 << 10;

pub struct Jobs {
    replicas: Replicas,
    store: Store,
}

impl Jobs {
    pub fn new(deployer: &Channel, store: Store) -> Self {
        Self { replicas: Replicas::new(deployer.deployer()), store }
    }

    pub async fn quantize(&self, mut request: QuantizeRequest, reporter: Reporter) -> Result<Artifact, Status> {
        let (source, reference) = inspect(&request, &self.store).await?;
        request.revision = match &source {
            Found::Known(source) => source.revision.clone(),
            Found::Foreign(source) => source.revision.clone(),
        };
        let note = note_for(&request, reference.as_ref());
        if let Some(artifact) = self.made_before(&note).await.map_err(|error| Status::unavailable(error.to_string()))? {
            return Ok(artifact);
        }

        let work = async |pod: Channel| client::quantize(&pod.quantizer(), request, &reporter).await;
        let artifact =
            self.replicas.in_a_job("quantize", spec(size(&source, reference.as_ref())), &reporter, work).await?;
        if let Err(error) = self.store.note(&note, artifact.encode_to_vec()).await {
            tracing::warn!(%error, "cannot note the artifact, so the same request will take a job again");
        }
        Ok(artifact)
    }

    pub async fn train(&self, pairs: Vec<TrainRewardRequest>, reporter: Reporter) -> Result<TrainedModel, Status> {
        let base = train::base_of(&pairs);
        let found =
            async { Source::parse(base)?.inspect(None).await }.await.map_err(|error| train::of_base(base, error))?;
        let mut size = size(&Found::Known(found.into()), None);
        size.source_bytes += BYTES_FOR_EACH_PAIR * pairs.len() as u64;
        let work =
            async |pod: Channel| reporter.follow(pod.trainer().train_reward(futures::stream::iter(pairs)).await?).await;
        self.replicas.in_a_job("train", spec(size), &reporter, work).await
    }

    /// Finds the artifact of an identical earlier request. An artifact's key is a hash of the weights, which only a job
    /// downloads, so a note in the bucket maps the request to the key.
    async fn made_before(&self, note: &Key) -> std::io::Result<Option<Artifact>> {
        let noted = self.store.read_note(note).await?.and_then(|bytes| Artifact::decode(&bytes[..]).ok());
        let Some(artifact) = noted else { return Ok(None) };
        for key in artifact.keys() {
            match key.parse() {
                Ok(key) if self.store.want(&key).await? => {}
                _ => return Ok(None),
            }
        }
        Ok(Some(Artifact { reused: true, seconds: Default::default(), ..artifact }))
    }
}

/// Inspects the model and its reference model from their headers, without downloading weights.
async fn inspect(request: &QuantizeRequest, store: &Store) -> Result<(Found, Option<Inspected>), Error> {
    let pinned = Some(request.revision.as_str()).filter(|pinned| !pinned.is_empty());
    let sources = crate::sources(request, Some(store)).await?;
    let source = sources.find_any(pinned, None, request.allow_foreign).await?;
    let named = request.quantization_settings.as_ref().map(|settings| &settings.reference_model);
    let Some(name) = named.filter(|name| !name.is_empty()) else { return Ok((source, None)) };
    let reference = async { Source::parse(name)?.inspect(None).await };
    Ok((source, Some(reference.await.map_err(|error| Error::Reference(name.clone(), error))?)))
}

fn spec(size: QuantizeJob) -> DeploymentSpec {
    DeploymentSpec { quantize_job: Some(size), ..DeploymentSpec::default() }
}

fn size(source: &Found, reference: Option<&Inspected>) -> QuantizeJob {
    let source: &Inspected = match source {
        Found::Known(source) => source,
        Found::Foreign(source) => return QuantizeJob { source_bytes: source.model.size_bytes, ..Default::default() },
    };
    let matrices = source.checkpoint.network().matrices().map(|dense| (dense.rows * dense.columns) as u64);
    QuantizeJob {
        source_bytes: [source].into_iter().chain(reference).map(|model| model.checkpoint.size_bytes()).sum(),
        largest_matrix_weights: matrices.max().unwrap_or(0),
    }
}

/// The key of the request's note. Chat settings that do not shape the model's input are left out of it.
fn note_for(request: &QuantizeRequest, reference: Option<&Inspected>) -> Key {
    let mut request = request.clone();
    let params = request.chat_settings.get_or_insert_default().generation_params.get_or_insert_default();
    *params = GenerationParams { max_input_tokens: params.max_input_tokens, ..GenerationParams::default() };
    let identity = format!("{} {} ", env!("CARGO_PKG_VERSION"), reference.map_or("", |it| &it.revision));
    blake3::hash(&[identity.into_bytes(), request.encode_to_vec()].concat()).into()
}
