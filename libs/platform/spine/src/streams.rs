//! Server streams that report progress and end with a result.

use futures::stream::BoxStream;
use gauntlet_proto::v1::{self, Progress};
use tokio::sync::watch;
use tonic::{Response, Status, Streaming};

pub type ResponseStream<T> = BoxStream<'static, Result<T, Status>>;

/// A stream's message, which may hold a progress report or the final result.
pub trait Reported: Send + 'static {
    type Outcome;

    fn of_progress(progress: Progress) -> Self;
    fn of_outcome(outcome: Self::Outcome) -> Self;
    /// Returns `Ok` for the result, `Err` for a progress report, and `None` for any other event.
    fn into_event(self) -> Option<Result<Self::Outcome, Progress>>;
}

macro_rules! reported {
    ($($message:ident in $events:ident: $event:ident($outcome:ident)),* $(,)?) => {$(
        impl Reported for v1::$message {
            type Outcome = v1::$outcome;

            fn of_progress(progress: Progress) -> Self {
                Self { event: Some(v1::$events::Event::Progress(progress)) }
            }

            fn of_outcome(outcome: v1::$outcome) -> Self {
                Self { event: Some(v1::$events::Event::$event(outcome)) }
            }

            fn into_event(self) -> Option<Result<v1::$outcome, Progress>> {
                match self.event {
                    Some(v1::$events::Event::Progress(progress)) => Some(Err(progress)),
                    Some(v1::$events::Event::$event(outcome)) => Some(Ok(outcome)),
                    _ => None,
                }
            }
        }
    )*};
}

reported!(
    BuildResponse in build_response: Build(Build),
    QuantizeResponse in quantize_response: Artifact(Artifact),
    RunCheckResponse in run_check_response: Check(StressCheck),
    RunProfileResponse in run_profile_response: LatencyProfile(LatencyProfile),
    RunRaceResponse in run_race_response: Race(Race),
    RunStressResponse in run_stress_response: Report(StressReport),
    TrainRewardResponse in train_reward_response: Model(TrainedModel),
);

/// The handle through which a long task reports its progress. A slow reader sees only the latest report.
#[derive(Clone)]
pub struct Reporter(watch::Sender<Progress>);

impl Reporter {
    pub fn channel() -> (Self, watch::Receiver<Progress>) {
        let (sender, receiver) = watch::channel(Progress::default());
        (Self(sender), receiver)
    }

    pub fn report(&self, progress: Progress) {
        self.0.send_replace(progress);
    }

    /// Whether the reader has gone. Work that is not cancelled by being dropped should check this, and stop.
    pub fn is_abandoned(&self) -> bool {
        self.0.is_closed()
    }

    /// Passes on the progress of another service's stream, and returns its result.
    pub async fn follow<M: Reported>(&self, call: Response<Streaming<M>>) -> Result<M::Outcome, Status> {
        let mut events = call.into_inner();
        while let Some(message) = events.message().await? {
            match message.into_event() {
                Some(Ok(result)) => {
                    // Read to the end of the stream, or the server would count the call as cancelled.
                    events.message().await?;
                    return Ok(result);
                }
                Some(Err(progress)) => self.report(progress),
                None => {}
            }
        }
        Err(Status::unavailable("the stream ended with no result"))
    }
}

/// Streams the progress of `work`, then its result. The work stops if the client leaves.
pub fn with_progress<M: Reported, Work>(work: impl FnOnce(Reporter) -> Work) -> ResponseStream<M>
where
    Work: Future<Output = Result<M::Outcome, Status>> + Send + 'static,
{
    let (reporter, mut reports) = Reporter::channel();
    let mut work = Box::pin(work(reporter));
    Box::pin(async_stream::stream! {
        loop {
            let finished = tokio::select! {
                result = &mut work => Some(result.map(M::of_outcome)),
                Ok(()) = reports.changed() => None,
            };
            if let Some(result) = finished {
                yield result;
                return;
            }
            let progress = reports.borrow_and_update().clone();
            yield Ok(M::of_progress(progress));
        }
    })
}
