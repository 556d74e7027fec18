//! Wake-ups. They carry no data and may be lost: a listener also wakes on a timer, and reads the database.

use std::time::Duration;

use tokio::sync::watch;

#[derive(Clone, Default)]
pub struct Signal(watch::Sender<()>);

impl Signal {
    pub fn raise(&self) {
        self.0.send_replace(());
    }

    pub fn listen(&self) -> Listener {
        Listener(self.0.subscribe())
    }
}

pub struct Listener(watch::Receiver<()>);

impl Listener {
    /// Returns once the signal has been raised since the last wait, or after `at_most`.
    pub async fn wait(&mut self, at_most: Duration) {
        tokio::select! {
            Ok(()) = self.0.changed() => {}
            () = tokio::time::sleep(at_most) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_signal_raised_between_waits_is_not_missed() {
        let signal = Signal::default();
        let mut listener = signal.listen();
        signal.raise();
        let woken = tokio::time::timeout(Duration::from_secs(60), listener.wait(Duration::from_secs(3600))).await;
        assert!(woken.is_ok());
    }
}
