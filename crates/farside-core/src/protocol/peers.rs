//! Failure detection: whether the PEs that a worker talks to are still there.
//!
//! A peer is lost if the back end says so, or if it stays silent for the timeout although it has been
//! pinged. So a stopped process and a cut cable are noticed too.

use crate::error::{Error, Result};
use crate::pe::Pe;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// How long a PE goes on after it has lost a peer. The launcher knows why the peer ended, so this lets
/// the launcher's message come first.
pub const GRACE: Duration = Duration::from_secs(1);

/// Which of its peers a PE depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JobPhase {
    /// It needs every peer.
    Running,
    /// It is in the last barrier of finalize, which a peer may have left already.
    Leaving,
    /// It has finalized, and needs no peer.
    Finalized,
    /// It needs every peer, but an MPI library in the process decides how long a peer may be silent.
    Hosted,
}

#[derive(Default)]
struct Peer {
    /// The first check since its last message.
    silent_since: Option<Instant>,
    is_pinged: bool,
    /// Why its connection has failed, and the first check since.
    lost: Option<(String, Option<Instant>)>,
}

/// The peers of one worker.
pub struct Peers {
    pub phase: JobPhase,
    /// The PE whose collective message this PE last found missing, unless that has come since.
    pub awaited: Option<Pe>,
    /// How long a peer may be silent. `None` is for ever.
    timeout: Option<Duration>,
    known: BTreeMap<Pe, Peer>,
    last_check: Instant,
}

impl Peers {
    pub fn new(phase: JobPhase, timeout: Option<Duration>, now: Instant) -> Self {
        Self { phase, awaited: None, timeout, known: BTreeMap::new(), last_check: now }
    }

    /// The time between two checks.
    pub fn period(&self) -> Duration {
        self.timeout.map_or(GRACE, |timeout| timeout.min(4 * GRACE)) / 8
    }

    /// Starts to watch `pe`.
    pub fn watch(&mut self, pe: Pe) {
        self.known.entry(pe).or_default();
    }

    /// Notes a sign of life from `pe`.
    pub fn hear(&mut self, pe: Pe) {
        self.known.entry(pe).or_default().silent_since = None;
    }

    /// Notes that the connection to `pe` has failed.
    pub fn lose(&mut self, pe: Pe, cause: impl ToString) {
        self.known.entry(pe).or_default().lost.get_or_insert_with(|| (cause.to_string(), None));
    }

    pub fn is_lost(&self, pe: Pe) -> bool {
        self.known.get(&pe).is_some_and(|peer| peer.lost.is_some())
    }

    /// Whether it is time for the next check.
    pub fn is_due(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.last_check) >= self.period()
    }

    /// Checks every peer if that is due. It returns the PEs to ping, and fails if a needed peer is gone.
    pub fn check(&mut self, now: Instant) -> Result<Vec<Pe>> {
        let (interval, mut silent) = (now.saturating_duration_since(self.last_check), Vec::new());
        if !self.is_due(now) {
            return Ok(silent);
        }
        self.last_check = now;
        // A check that is very late means that the whole job was suspended, so silence means nothing.
        let is_excused = matches!(self.phase, JobPhase::Finalized | JobPhase::Hosted)
            || interval > 4 * self.period() + GRACE;
        for (&pe, peer) in &mut self.known {
            if peer.silent_since.is_none() || is_excused {
                (peer.silent_since, peer.is_pinged) = (Some(now), false);
            }
            if let Some((cause, since)) = &mut peer.lost {
                // In finalize a peer exits only once its messages have arrived, so its loss matters only if one is missing.
                let is_needed = matches!(self.phase, JobPhase::Running | JobPhase::Hosted)
                    || self.phase == JobPhase::Leaving && self.awaited == Some(pe);
                if now - *since.get_or_insert(now) >= GRACE && is_needed {
                    return Err(Error::PeerLost { peer: pe, cause: cause.clone() });
                } else if self.phase == JobPhase::Leaving {
                    continue;
                }
            }
            let Some((timeout, since)) = self.timeout.zip(peer.silent_since) else { continue };
            if now - since > timeout && self.phase == JobPhase::Leaving && self.awaited != Some(pe)
            {
                // It may have exited while this PE was paused, and its last reply may have been lost then.
                peer.lost = Some((format!("it has not answered for {timeout:?}"), Some(now)));
            } else if now - since > timeout {
                return Err(Error::PeerSilent { peer: pe, timeout });
            } else if now - since > timeout / 4 && !peer.is_pinged && peer.lost.is_none() {
                peer.is_pinged = true;
                silent.push(pe);
            }
        }
        Ok(silent)
    }
}
