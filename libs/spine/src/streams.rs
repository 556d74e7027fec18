//! Server streams that report progress and end with a result.

use futures::stream::BoxStream;
use gauntlet_proto::v1::Progress;
use tokio::sync::watch;
use tonic::{Response, Status, Streaming};

pub type ResponseStream<T> = BoxStream<'static, Result<T, Status>>;

/// Where long work says how far it has come. A slow reader sees only the latest report.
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

    /// Whether the reader has gone, so that work which cannot be dropped should end itself.
    pub fn is_abandoned(&self) -> bool {
        self.0.is_closed()
    }

    /// Passes on the progress of another service's stream, and returns its result. `read` tells the two apart,
    /// and gives nothing for an event that it does not know.
    pub async fn follow<M, T>(
        &self,
        call: Response<Streaming<M>>,
        read: impl Fn(M) -> Option<Result<T, Progress>>,
    ) -> Result<T, Status> {
        let mut events = call.into_inner();
        while let Some(message) = events.message().await? {
            match read(message) {
                Some(Ok(result)) => {
                    // Leaving before the stream's end would count as cancelling it.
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
pub fn with_progress<T, Work>(wrap: fn(Progress) -> T, work: impl FnOnce(Reporter) -> Work) -> ResponseStream<T>
where
    T: Send + 'static,
    Work: Future<Output = Result<T, Status>> + Send + 'static,
{
    let (reporter, mut reports) = Reporter::channel();
    let mut work = Box::pin(work(reporter));
    Box::pin(async_stream::stream! {
        loop {
            let finished = tokio::select! {
                result = &mut work => Some(result),
                Ok(()) = reports.changed() => None,
            };
            if let Some(result) = finished {
                yield result;
                return;
            }
            let progress = reports.borrow_and_update().clone();
            yield Ok(wrap(progress));
        }
    })
}
