//! A replica whose engine breaks or is held, as its clients and its deployer see it.

use std::collections::BTreeSet;
use std::sync::mpsc;
use std::time::Duration;

use gauntlet_engine::models::{CausalModel, DecoderShape};
use gauntlet_engine::{Batch, CacheShape, Engine, EngineConfig, Fault, Generator};
use gauntlet_proto::v1::{ChatRequest, GenerateRequest, GenerationParams, GetReplicaRequest, Hardware};
use gauntlet_spine::client::Channel;
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::*;

/// Stalls in its first step, and panics once the sender is dropped.
struct Broken(mpsc::Receiver<()>);

impl CausalModel for Broken {
    fn shape(&self) -> DecoderShape {
        DecoderShape {
            vocabulary: gauntlet_testkit::VOCABULARY,
            context: 1000,
            cache: CacheShape::of_blocks(1000),
            cache_bytes: 0,
        }
    }

    fn forward(&mut self, _: &Batch, _: &mut dyn FnMut(&[f32])) -> Result<(), Fault> {
        panic!("a bug in a kernel: {:?}", self.0.recv())
    }
}

async fn broken_replica(config: EngineConfig) -> (Channel, mpsc::Sender<()>) {
    let (server, trigger) = broken_server(config);
    (start(server).await, trigger)
}

fn broken_server(config: EngineConfig) -> (Server, mpsc::Sender<()>) {
    let (trigger, gate) = mpsc::channel();
    (server_of(Broken(gate), config), trigger)
}

fn server_of(decoder: impl CausalModel + 'static, config: EngineConfig) -> Server {
    let tokenizer = Arc::new(gauntlet_text::Tokenizer::load(gauntlet_testkit::TinyModel::llama(1).path()).unwrap());
    let generator = Generator { decoder: Box::new(decoder), tokenizer: tokenizer.clone(), eos_tokens: BTreeSet::new() };
    let replica = Replica {
        adapter: None,
        decision_prompt: None,
        revision: String::new(),
        engine: Engine::start(Some(generator), None, config).unwrap(),
        tokenizer: Some(tokenizer),
        model: String::new(),
        head: None,
        defaults: None,
        thinks_unasked: Default::default(),
        weight_bytes: 0,
        cache_bytes: 0,
        hardware: Hardware::default(),
    };
    server(Tenants { base: Arc::new(replica), others: Others::None }, config.requests)
}

async fn start(server: Server) -> Channel {
    let listener = gauntlet_spine::bind("127.0.0.1:0").await.unwrap();
    let channel = Channel::new(&listener.local_addr().unwrap().to_string()).unwrap();
    tokio::spawn(server.serve(listener, CancellationToken::new()));
    channel
}

fn request() -> GenerateRequest {
    GenerateRequest { prompt: "hello".into(), ..GenerateRequest::default() }
}

#[tokio::test]
async fn a_panic_or_a_stall_ends_streams_as_unavailable_and_turns_health_to_not_serving() {
    for (panics, stall_timeout) in [(true, Duration::from_secs(600)), (false, Duration::from_millis(200))] {
        let (channel, trigger) = broken_replica(EngineConfig { stall_timeout, ..EngineConfig::default() }).await;
        let mut health =
            HealthClient::new(channel.clone()).watch(HealthCheckRequest::default()).await.unwrap().into_inner();
        assert_eq!(health.message().await.unwrap().unwrap().status(), ServingStatus::Serving);

        let mut stream = channel.inference().generate(request()).await.unwrap().into_inner();
        let _held = (!panics).then_some(trigger);
        assert_eq!(stream.message().await.unwrap_err().code(), Code::Unavailable);
        assert_eq!(health.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    }
}

#[tokio::test]
async fn of_ten_held_requests_with_room_for_four_six_are_exhausted() {
    let (channel, _held) = broken_replica(EngineConfig { requests: 4, ..EngineConfig::default() }).await;
    let calls = futures::future::join_all((0..10).map(async |_| channel.inference().generate(request()).await)).await;
    let refusals: Vec<_> = calls.iter().filter_map(|call| Some(call.as_ref().err()?.code())).collect();
    assert_eq!(refusals, [Code::ResourceExhausted; 6]);
}

#[tokio::test]
async fn one_connection_can_fill_the_whole_queue_and_be_refused() {
    let (channel, _held) = broken_replica(EngineConfig::default()).await;
    let call = async |_| channel.inference().generate(request()).await;
    let calls = futures::future::join_all((0..EngineConfig::default().requests + 3).map(call));
    let calls = tokio::time::timeout(Duration::from_secs(120), calls).await.expect("calls waited for a stream");
    let refusals: Vec<_> = calls.iter().filter_map(|call| Some(call.as_ref().err()?.code())).collect();
    assert_eq!(refusals, [Code::ResourceExhausted; 3]);
}

#[tokio::test]
async fn an_open_stream_keeps_its_place_in_the_servers_limit_and_health_still_answers() {
    let (server, _held) = broken_server(EngineConfig::default());
    let channel = start(server.max_open_requests(1)).await;
    let _open = channel.inference().generate(request()).await.unwrap();
    let refusal = channel.inference().generate(request()).await.unwrap_err();
    // The engine's queue has room, so only the server's limit can have refused it.
    assert_eq!(refusal.code(), Code::ResourceExhausted);
    assert!(HealthClient::new(channel).check(HealthCheckRequest::default()).await.is_ok());
}

#[tokio::test]
async fn a_deadline_ends_a_stream_that_has_begun() {
    let (channel, _held) = broken_replica(EngineConfig::default()).await;
    let call = channel.inference().generate(gauntlet_spine::client::within(Duration::from_secs(1), request())).await;
    assert_eq!(call.unwrap().into_inner().message().await.unwrap_err().code(), Code::DeadlineExceeded);
}

/// A model with four KV blocks. Before each step it sends the step's token count, and blocks until there is room to
/// send it.
struct Stepped(tokio::sync::mpsc::Sender<usize>);

impl CausalModel for Stepped {
    fn shape(&self) -> DecoderShape {
        DecoderShape {
            vocabulary: gauntlet_testkit::VOCABULARY,
            context: 1000,
            cache: CacheShape::of_blocks(4),
            cache_bytes: 0,
        }
    }

    fn forward(&mut self, batch: &Batch, take: &mut dyn FnMut(&[f32])) -> Result<(), Fault> {
        let _ = self.0.blocking_send(batch.tokens.len());
        let mut logits = [0.0; gauntlet_testkit::VOCABULARY];
        logits[9] = 1.0;
        batch.outputs.iter().for_each(|_| take(&logits));
        Ok(())
    }
}

#[tokio::test]
async fn a_client_that_leaves_while_preempted_frees_its_place_before_the_other_ends() {
    for streamed in [false, true] {
        let (report, mut steps) = tokio::sync::mpsc::channel(1);
        let channel = start(server_of(Stepped(report), EngineConfig::default())).await;
        let load = async || channel.inference().get_replica(GetReplicaRequest::default()).await.unwrap().into_inner();
        let params = GenerationParams { temperature: Some(0.0), max_output_tokens: Some(40), ..Default::default() };
        let chat = ChatRequest { generation_params: Some(params), ..Default::default() };
        let _staying = channel.inference().stream_chat(chat.clone()).await.unwrap();

        let leaving = async {
            if !streamed {
                channel.inference().chat(chat.clone()).await.unwrap();
            }
            let mut stream = channel.inference().stream_chat(chat).await.unwrap().into_inner();
            while stream.message().await.unwrap().is_some() {}
        };
        let until_preempted = async {
            while load().await.requests < 2 {}
            while steps.recv().await != Some(2) {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            while steps.recv().await != Some(1) {}
        };
        tokio::select! {
            () = leaving => panic!("it was not meant to finish"),
            () = until_preempted => {}
        }
        while load().await.requests == 2 {
            tokio::time::sleep(Duration::from_millis(100)).await;
            assert_eq!(steps.recv().await, Some(1));
        }
        // If the preempted request ran again, it would recompute all its tokens in one step.
        while load().await.requests > 0 {
            assert!(steps.try_recv().ok().is_none_or(|tokens| tokens == 1));
        }
        assert_eq!(load().await.kv_blocks_used, 0);
    }
}
