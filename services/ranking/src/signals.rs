//! Retries, thumbs and continued conversations, which are counted apart from votes.

use std::sync::Arc;
use std::time::Duration;

use gauntlet_proto::paging::MAX_PAGE_SIZE;
use gauntlet_proto::v1::signal_service_server::SignalService;
use gauntlet_proto::v1::*;
use gauntlet_requests::in_range;
use gauntlet_spine::caller::Caller;
use gauntlet_spine::now_millis;
use gauntlet_spine::reply_id::ReplyId;
use gauntlet_stats::{mean, wilson};
use tonic::{Request, Response, Status};

use crate::Shared;
use crate::ballot_box::TIME_TO_VOTE;
use crate::store::{UserSignals, unavailable};

/// Gateways report their replies in batches, so a quick signal may arrive before its reply does.
const REPORT_POLLS: u32 = 30;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const CLOCK_SKEW_MILLIS: i64 = 3600 * 1000;

pub struct Service(pub Arc<Shared>);

impl Service {
    async fn exposure(&self, reply: &ReplyId) -> Result<Option<(String, String, String)>, Status> {
        for _ in 0..REPORT_POLLS {
            if let Some(found) = self.0.store.exposure(&reply.exposure_id).await.map_err(unavailable)? {
                return Ok(Some(found));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(None)
    }
}

#[tonic::async_trait]
impl SignalService for Service {
    async fn report_signal(
        &self,
        request: Request<ReportSignalRequest>,
    ) -> Result<Response<ReportSignalResponse>, Status> {
        let (caller, request) = (Caller::of(&request), request.into_inner());
        if request.signal() == Signal::Unspecified {
            return Err(Status::invalid_argument("signal: must be retry, thumb_up, thumb_down or continued"));
        }
        let unknown = || {
            Status::not_found(
                "reply_id: this key has had no such reply in the last day, to a request with a name or a user",
            )
        };
        let recent = now_millis() - TIME_TO_VOTE.as_millis() as i64..now_millis() + CLOCK_SKEW_MILLIS;
        let reply =
            ReplyId::parse(&request.reply_id).filter(|it| recent.contains(&it.made_at_millis)).ok_or_else(unknown)?;
        let found = self.exposure(&reply).await?.filter(|(_, key_name, _)| *key_name == caller.key_name());
        let (submission_id, _, user) = found.ok_or_else(unknown)?;
        if !request.user.is_empty() && gauntlet_db::text(&request.user) != user {
            return Err(Status::invalid_argument("user: the reply was made for another user"));
        }
        self.0.store.add_signal(&reply, request.signal()).await.map_err(unavailable)?;
        Ok(Response::new(ReportSignalResponse { submission_id }))
    }

    async fn get_signals(&self, request: Request<GetSignalsRequest>) -> Result<Response<GetSignalsResponse>, Status> {
        let (GetSignalsRequest { submission_id, name }, store) = (request.into_inner(), &self.0.store);
        if submission_id.is_empty() && name.is_empty() {
            return Err(Status::invalid_argument("submission_id: give a submission, a name, or both"));
        }
        let mut users = store.user_signals(&submission_id, &name.to_ascii_lowercase()).await.map_err(unavailable)?;
        let voids = store.voids().await.map_err(unavailable)?;
        users.retain(|user| !voids.cover(&user.voter_key, &user.voter_user));
        let mut entries = Vec::from_iter(users.chunk_by(|a, b| a.submission_id == b.submission_id).map(summary));
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.num_replies));
        Ok(Response::new(GetSignalsResponse { entries }))
    }

    async fn record_traffic(
        &self,
        request: Request<RecordTrafficRequest>,
    ) -> Result<Response<RecordTrafficResponse>, Status> {
        let exposures = request.into_inner().exposures;
        in_range("exposures: number of exposures", exposures.len(), 1..=MAX_PAGE_SIZE as usize)?;
        self.0.store.add_exposures(exposures).await.map_err(unavailable)?;
        Ok(Response::new(RecordTrafficResponse {}))
    }
}

fn summary(users: &[UserSignals]) -> EntrySignals {
    // A rate between 0 and 1 varies no more than a coin with the same mean, so Wilson's interval over users holds.
    let rate = |counts: fn(&UserSignals) -> [i64; 2]| {
        let own = users.iter().map(counts).filter(|&[_, all]| all > 0);
        let rates = Vec::from_iter(own.map(|[some, all]| (some as f64 / all as f64).min(1.0)));
        let rate = mean(&rates)?;
        let [lower, upper] = wilson(rate, rates.len() as f64);
        Some(UserRate { rate, lower, upper, num_users: rates.len() as u32 })
    };
    EntrySignals {
        submission_id: users[0].submission_id.clone(),
        num_replies: users.iter().map(|user| user.replies as u64).sum(),
        num_users: users.iter().filter(|user| user.replies > 0).count() as u32,
        num_fallbacks: users.iter().map(|user| user.fallbacks as u64).sum(),
        retried: rate(|user| [user.retries, user.replies]),
        continued: rate(|user| [user.continued, user.replies]),
        thumbs_up: rate(|user| [user.thumbs_up, user.thumbs_up + user.thumbs_down]),
    }
}
