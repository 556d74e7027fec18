//! Background loops that keep large boards' ratings and the judge's agreement current, and clear out what has expired.

use std::time::{Duration, Instant};

use gauntlet_proto::HUMAN_BOARD;
use gauntlet_spine::{now_millis, trace};
use tracing::Instrument;

use crate::Shared;
use crate::ballot_box::TIME_TO_VOTE;
use crate::opinions::Opinions;
use crate::store::{Log, Store, unavailable};

const LEAST_REST: Duration = Duration::from_secs(2);
/// This limits fitting to a fifth of a core, however fast votes come. The measured time may include waiting for the
/// database, so the rest is capped.
const REST_FOR_EACH_SECOND_OF_WORK: u32 = 4;
const MOST_REST: Duration = Duration::from_secs(30);
const CLEARING_INTERVAL: Duration = Duration::from_secs(600);
/// Battles are kept this long past their deadline, to allow for votes in flight and for clock skew.
const GRACE: Duration = Duration::from_secs(3600);

pub async fn keep_fitted(shared: &Shared, judge: &str) {
    let mut opinions_as_of = None;
    loop {
        let pass = async {
            let ends = shared.store.ends().await.map_err(unavailable)?;
            shared.catch_up().await?;
            let (began, as_of) =
                (Instant::now(), Some((ends.opinions, ends.logs[Log::HumanVotes as usize], ends.voidings)));
            if as_of != opinions_as_of {
                let version = shared.opinions.borrow().version + 1;
                let opinions = Opinions::read(&shared.store, judge, &shared.ledger.voids(), version).await;
                shared.opinions.send_replace(opinions.map_err(unavailable)?.into());
                opinions_as_of = as_of;
            }
            shared.fits.renew([HUMAN_BOARD, judge]).await.map(|()| began.elapsed())
        };
        let took = pass.instrument(trace::resume("fitting", &trace::unsampled())).await.unwrap_or_else(|status| {
            tracing::warn!(cause = status.message(), "cannot bring the ratings up to date yet");
            Duration::ZERO
        });
        tokio::time::sleep((took * REST_FOR_EACH_SECOND_OF_WORK).clamp(LEAST_REST, MOST_REST)).await;
    }
}

pub async fn clear_lapsed_battles(store: &Store) {
    loop {
        let lapsed = now_millis() - (TIME_TO_VOTE + GRACE).as_millis() as i64;
        let cleared = store.clear_battles(lapsed).await.and(store.clear_signals(lapsed).await);
        if let Err(error) = cleared.and(store.clear_comparisons(now_millis()).await) {
            tracing::warn!(cause = %error, "cannot clear the lapsed battles yet");
        }
        tokio::time::sleep(CLEARING_INTERVAL).await;
    }
}
