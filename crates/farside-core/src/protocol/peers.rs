//! Whether the PEs that this one talks to are still there.

use crate::error::{Error, Result};
use crate::pe::Pe;
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// How long a PE outlives its connection to another. The launcher knows why that one ended, and speaks
/// first.
pub const GRACE: Duration = Duration::from_secs(1);

/// Where a PE is in its use of the library.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// It needs every peer.
    Running,
    /// It is in the last barrier, which a peer may have left already.
    Leaving,
    /// It needs none.
    Resting,
    /// Another library in the process watches its peers.
    Hosted,
}

struct Peer {
    has_spoken: bool,
    /// When it was last found to have spoken.
    heard: Instant,
    is_pinged: bool,
    lost: Option<(Instant, String)>,
}

pub struct Peers {
    pub stage: Stage,
    /// How long a peer may be silent, unless that is for ever.
    timeout: Option<Duration>,
    known: HashMap<Pe, Peer>,
    last_round: Instant,
}

impl Peers {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { stage: Stage::Running, timeout, known: HashMap::new(), last_round: Instant::now() }
    }

    /// The time between two rounds.
    pub fn period(&self) -> Duration {
        self.timeout.map_or(GRACE, |timeout| timeout.min(4 * GRACE)) / 8
    }

    fn peer(&mut self, pe: Pe) -> &mut Peer {
        self.known.entry(pe).or_insert_with(|| Peer {
            has_spoken: false,
            heard: Instant::now(),
            is_pinged: false,
            lost: None,
        })
    }

    /// Starts to watch `pe`.
    pub fn watch(&mut self, pe: Pe) {
        self.peer(pe);
    }

    pub fn hear(&mut self, pe: Pe) {
        self.peer(pe).has_spoken = true;
    }

    pub fn lose(&mut self, pe: Pe, cause: String) {
        self.peer(pe).lost.get_or_insert((Instant::now(), cause));
    }

    pub fn is_lost(&self, pe: Pe) -> bool {
        self.known.get(&pe).is_some_and(|peer| peer.lost.is_some())
    }

    /// Makes a round if one is due, and returns the PEs to ping.
    pub fn round(&mut self, now: Instant) -> Result<Vec<Pe>> {
        let (late, mut silent) = (now.saturating_duration_since(self.last_round), Vec::new());
        if late < self.period() {
            return Ok(silent);
        }
        self.last_round = now;
        // After the whole job was suspended, silence means nothing.
        let is_excused = matches!(self.stage, Stage::Resting | Stage::Hosted)
            || late > 4 * self.period() + GRACE;
        for (&pe, peer) in &mut self.known {
            if std::mem::take(&mut peer.has_spoken) || is_excused {
                (peer.heard, peer.is_pinged) = (now, false);
            }
            match (&peer.lost, self.timeout) {
                (Some((since, cause)), _)
                    if self.stage == Stage::Running && now - *since > GRACE =>
                {
                    return Err(Error::PeerLost { peer: pe, cause: cause.clone() });
                }
                (_, Some(timeout)) if now - peer.heard > timeout => {
                    return Err(Error::PeerSilent { peer: pe, timeout });
                }
                (None, Some(timeout)) if now - peer.heard > timeout / 4 && !peer.is_pinged => {
                    peer.is_pinged = true;
                    silent.push(pe);
                }
                _ => {}
            }
        }
        Ok(silent)
    }
}
