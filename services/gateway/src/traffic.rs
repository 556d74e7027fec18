//! Counts the replies that each user gets, and reports them to ranking in batches, so that no request waits for a write.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gauntlet_proto::paging::MAX_PAGE_SIZE;
use gauntlet_proto::v1::{Exposure, RecordTrafficRequest};
use gauntlet_spine::client::{self, Signals};
use gauntlet_spine::trace;
use tracing::Instrument;

const INTERVAL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(5);
/// While ranking is down, the replies to further users go uncounted.
const MAX_PENDING: usize = 100_000;

pub struct Traffic {
    ranking: Signals,
    pending: Mutex<HashMap<String, Exposure>>,
}

impl Traffic {
    pub fn new(ranking: Signals) -> Self {
        Self { ranking, pending: Mutex::default() }
    }

    pub fn count(&self, exposure: Exposure) {
        let mut pending = self.pending();
        if let Some(known) = pending.get_mut(&exposure.id) {
            known.num_replies += exposure.num_replies;
            known.num_fallbacks += exposure.num_fallbacks;
        } else if pending.len() < MAX_PENDING {
            pending.insert(exposure.id.clone(), exposure);
        }
    }

    pub async fn keep_reporting(&self) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            self.report().await;
        }
    }

    pub async fn report(&self) {
        loop {
            let exposures =
                Vec::from_iter(self.pending().extract_if(|_, _| true).take(MAX_PAGE_SIZE as usize).map(|(_, it)| it));
            let (is_last, mut ranking) = (exposures.len() < MAX_PAGE_SIZE as usize, self.ranking.clone());
            if exposures.is_empty() {
                return;
            }
            let request = client::within(TIMEOUT, RecordTrafficRequest { exposures: exposures.clone() });
            if let Err(status) =
                ranking.record_traffic(request).instrument(trace::resume("traffic", &trace::unsampled())).await
            {
                tracing::warn!(cause = status.message(), "cannot report the traffic yet");
                return exposures.into_iter().for_each(|exposure| self.count(exposure));
            } else if is_last {
                return;
            }
        }
    }

    fn pending(&self) -> MutexGuard<'_, HashMap<String, Exposure>> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
