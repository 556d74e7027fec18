//! Latency against concurrency, in a closed loop, on a replica that serves nobody else.

use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use gauntlet_chat::Settings;
use gauntlet_proto::v1::*;
use gauntlet_spine::client::Deployer;
use gauntlet_spine::streams::Reporter;
use gauntlet_stats::{mean, percentile, throughput_at_budget};
use tonic::Status;
use tracing::Instrument;

use crate::Stress;
use crate::target::Target;

const MAX_CONCURRENCY: usize = 64;
const MIN_REQUESTS: usize = 4;
const REQUESTS_PER_CLIENT: usize = 2;
/// The replica is removed this long after its last renewal, should this service die without removing it.
const LIFETIME_SECONDS: u32 = 60;
const RENEW_EVERY: Duration = Duration::from_secs(15);
/// A model answers at the length of its earlier turns, so short ones would make it look faster than it is.
const MESSAGES_IN_A_BOT_TURN: usize = 6;
/// More than any tokenizer needs for English, so that a conversation always overflows the input.
const BYTES_PER_TOKEN: usize = 8;

impl Stress {
    pub(crate) async fn profile(
        &self,
        deployment_id: &str,
        budget: f64,
        reporter: &Reporter,
    ) -> Result<LatencyProfile, Status> {
        let mut deployer = self.replicas.deployer();
        let original = deployer.get_deployment(GetDeploymentRequest { id: deployment_id.into() }).await?.into_inner();
        let settings = original.spec.as_ref().and_then(|spec| spec.chat_settings.clone()).unwrap_or_default();
        let input_tokens =
            Settings::resolve(&settings, true).map_err(|error| Status::invalid_argument(error.0))?.max_input_tokens;

        reporter.report(Progress::items("starting a replica", 0, 0));
        let copy = CreateDeploymentRequest {
            id: format!("{deployment_id}.profile-{:08x}", rand::random::<u32>()),
            spec: original.spec,
            lifetime_seconds: LIFETIME_SECONDS,
        };
        let mut own = Temporary { deployer, request: Some(copy.clone()) };
        own.deployer.create_deployment(copy.clone()).await?;
        let result = tokio::select! {
            result = async { measure(&self.target(&copy.id).await?, input_tokens, budget, reporter).await } => result,
            Err(status) = own.keep_alive() => Err(status),
        };
        own.remove().await?;
        result
    }
}

/// A deployment that is removed however the profile ends, cancellation included.
struct Temporary {
    deployer: Deployer,
    request: Option<CreateDeploymentRequest>,
}

impl Temporary {
    async fn keep_alive(&mut self) -> Result<(), Status> {
        while let Some(request) = self.request.clone() {
            tokio::time::sleep(RENEW_EVERY).await;
            self.deployer.create_deployment(request).await?;
        }
        Ok(())
    }

    async fn remove(&mut self) -> Result<(), Status> {
        if let Some(CreateDeploymentRequest { id, .. }) = self.request.take() {
            self.deployer.delete_deployment(DeleteDeploymentRequest { id }).await?;
        }
        Ok(())
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if self.request.is_some() {
            let mut orphan = Self { deployer: self.deployer.clone(), request: self.request.take() };
            tokio::spawn(async move { orphan.remove().await }.in_current_span());
        }
    }
}

async fn measure(
    target: &Target,
    input_tokens: usize,
    budget: f64,
    reporter: &Reporter,
) -> Result<LatencyProfile, Status> {
    let hardware = target.replica.clone().get_replica(GetReplicaRequest::default()).await?.into_inner().hardware;
    let conversations = gauntlet_chat::conversations::built_in();
    let mut requests = (0..).map(|number| full_length(&conversations, number, input_tokens));
    reporter.report(Progress::items("warming up", 0, 0));
    target.chat(conversations[0].clone()).await?;

    let mut levels: Vec<LatencyLevel> = Vec::new();
    for concurrency in (0..=MAX_CONCURRENCY.ilog2()).map(|power| 1 << power) {
        let batch = requests.by_ref().take(MIN_REQUESTS.max(REQUESTS_PER_CLIENT * concurrency)).collect();
        levels.push(level(target, concurrency, batch, reporter).await?);
        if levels.last().is_some_and(|level| level.mean_seconds > budget) {
            break;
        }
    }
    let curve: Vec<_> = levels.iter().map(|level| (level.concurrency, level.mean_seconds)).collect();
    Ok(LatencyProfile {
        budget_seconds: budget,
        throughput_at_budget: throughput_at_budget(&curve, budget),
        over_budget: levels[0].mean_seconds > budget,
        peak_throughput: levels.iter().map(|level| level.throughput).fold(0.0, f64::max),
        hardware,
        levels,
    })
}

async fn level(
    target: &Target,
    concurrency: usize,
    requests: Vec<ChatRequest>,
    reporter: &Reporter,
) -> Result<LatencyLevel, Status> {
    let (count, start) = (requests.len(), Instant::now());
    let mut replies = futures::stream::iter(requests).map(|request| target.chat(request)).buffer_unordered(concurrency);
    let (mut seconds, mut usages) = (Vec::new(), Vec::new());
    loop {
        reporter.report(Progress::items(format!("concurrency {concurrency}"), seconds.len(), count));
        let Some((response, latency)) = replies.try_next().await? else { break };
        seconds.push(latency);
        usages.push(response.usage.unwrap_or_default());
    }
    let mean_of =
        |tokens: fn(&Usage) -> u32| usages.iter().map(|usage| f64::from(tokens(usage))).sum::<f64>() / count as f64;
    Ok(LatencyLevel {
        concurrency: concurrency as u32,
        requests: count as u32,
        throughput: count as f64 / start.elapsed().as_secs_f64(),
        mean_seconds: mean(&seconds).unwrap_or_default(),
        p50_seconds: percentile(&seconds, 50).unwrap_or_default(),
        p90_seconds: percentile(&seconds, 90).unwrap_or_default(),
        input_tokens: mean_of(|usage| usage.input_tokens),
        cached_tokens: mean_of(|usage| usage.cached_tokens),
        output_tokens: mean_of(|usage| usage.output_tokens),
    })
}

/// A conversation longer than the input. The memory and every message begin with the request's number, so
/// wherever it is cut, and whichever templates are empty, no other request has its prefix.
fn full_length(conversations: &[ChatRequest], number: usize, input_tokens: usize) -> ChatRequest {
    let base = &conversations[number % conversations.len()];
    let mut messages =
        conversations.iter().cycle().skip(number).flat_map(|chat| &chat.chat_history).map(|turn| turn.message.as_str());
    let turn = |sender: &str, text: &str| Turn { sender: sender.to_owned(), message: format!("({number}) {text}") };
    let (mut chat_history, mut bytes) = (Vec::new(), 0);
    while bytes < input_tokens * BYTES_PER_TOKEN {
        for (sender, count) in [(&base.user_name, 1), (&base.bot_name, MESSAGES_IN_A_BOT_TURN)] {
            let text = messages.by_ref().take(count).collect::<Vec<_>>().join(" ");
            bytes += text.len();
            chat_history.push(turn(sender, &text));
        }
    }
    chat_history.push(turn(&base.user_name, "Please explain in detail, step by step, what I should do next and why."));

    ChatRequest {
        memory: format!("({number}) {}", base.memory),
        chat_history,
        seed: Some(number as u64),
        ..base.clone()
    }
}
