//! The messages of a call sequence. Within a node the sender publishes a message in its own sync slots.
//! Between nodes a message is an active message.
//!
//! Members that make different calls must get an error, not a hang. So on a node every member publishes
//! its call's tag in the first round, whether or not it has anything to send. An active message carries
//! the tag, and a member that has waited long for one sends a probe with its own tag.

use super::slot_table::TeamSlots;
use super::sync_slots::SyncSlots;
use super::tag::Tag;
use crate::error::{Error, Result};
use crate::kernel::bytes::Bytes;
use crate::pe::PeSet;
use crate::progress::agent::{Effort, WorkStatus};
use crate::progress::waiter::Wait;
use crate::protocol::{Envelope, Mismatch, Network};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// One member's side of a sequence's messages.
pub struct Messages {
    pub pe_set: PeSet,
    pub rank: usize,
    /// The team's sync slots, and which of each pair is this sequence's. An active set has none, so all its
    /// messages take the network, and its calls are not numbered.
    team_slots: Option<(TeamSlots, usize)>,
    /// The network and the sequence's name on it, if members are on other nodes.
    network_sequence: Option<(Arc<Network>, u64)>,
    /// The rounds of the calls that have finished.
    pub base: u64,
    /// The last round that this member has published.
    published: u64,
    /// The round that it is waiting for, and when it will next probe.
    probe: Option<(u64, Instant)>,
}

impl Messages {
    pub fn new(
        pe_set: PeSet,
        rank: usize,
        team_slots: Option<(TeamSlots, usize)>,
        network_sequence: Option<(Arc<Network>, u64)>,
    ) -> Self {
        Self { pe_set, rank, team_slots, network_sequence, base: 0, published: 0, probe: None }
    }

    /// The sync slots of a member on this node.
    #[inline(always)]
    fn sync_slots(&self, rank: usize) -> Option<&SyncSlots> {
        let (team_slots, which) = self.team_slots.as_ref()?;
        (self.network_sequence.is_none() || team_slots.is_on_node(self.pe_set.pe(rank)))
            .then(|| &team_slots.pair(rank)[*which])
    }

    /// Whether this member has closed the sequence.
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.sync_slots(self.rank).is_some_and(SyncSlots::is_closed)
    }

    /// Closes the sequence, so that members that wait for this one get an error instead of a hang.
    pub fn close_broken(&self) {
        if let Some(own) = self.sync_slots(self.rank) {
            own.close_broken();
        }
        if let Some((network, sequence)) = &self.network_sequence {
            network.close(*sequence, false);
        }
    }

    /// Starts afresh, under another name. No member may be in a call.
    pub fn reset(&mut self, name: u64) {
        if let Some(own) = self.sync_slots(self.rank) {
            own.wipe();
        }
        if let Some((network, sequence)) = &mut self.network_sequence {
            network.close(std::mem::replace(sequence, name), true);
        }
        (self.base, self.published) = (0, 0);
    }

    /// Ends a call of this many rounds.
    #[inline(always)]
    pub fn finish(&mut self, rounds: usize) {
        self.base += rounds as u64;
        if let Some(own) = self.sync_slots(self.rank) {
            own.cell(self.base + 1).prepare();
        }
    }

    #[inline(always)]
    fn publish(&mut self, round: usize, tag: Tag, words: &[u64]) {
        let number = self.base + 1 + round as u64;
        if self.published < number {
            self.published = number;
            if let Some(own) = self.sync_slots(self.rank) {
                own.publish(number, tag.at_step(round), words);
            }
        }
    }

    fn envelope(&self, tag: Tag) -> (&Network, Envelope) {
        let (network, sequence) =
            self.network_sequence.as_ref().expect("a member without sync slots is on another node");
        (network, Envelope { sequence: *sequence, base: self.base, tag: tag.0 })
    }

    #[inline(always)]
    pub fn send(&mut self, round: usize, to: usize, tag: Tag, words: &[u64]) {
        if round > 0 {
            self.publish(0, tag, &[]);
        }
        if self.sync_slots(to).is_some() {
            return self.publish(round, tag, words);
        }
        let (network, envelope) = self.envelope(tag);
        network.send(self.pe_set.pe(to), envelope, round as u8, Bytes::of(words));
    }

    #[inline(always)]
    pub fn receive(
        &mut self,
        (round, from): (usize, usize),
        tag: Tag,
        words: &mut [u64],
        effort: Effort,
    ) -> Result<WorkStatus> {
        self.publish(0, tag, &[]);
        let number = self.base + 1 + round as u64;
        let (Some(sync_slots), Some((team_slots, _))) = (self.sync_slots(from), &self.team_slots)
        else {
            return self.receive_off_node((round, from), tag, words);
        };
        let cell = sync_slots.cell(number);
        let has_come = match effort {
            Effort::Patient => team_slots.waiter().soon(|| cell.holds(number)),
            _ => cell.holds(number),
        };
        if has_come && cell.tag() == tag.at_step(round) {
            cell.read(words);
            return Ok(WorkStatus::Done);
        } else if !has_come && effort == Effort::Light {
            return Ok(WorkStatus::AwaitingPeer(self.pe_set.pe(from)));
        }
        self.missed((round, from), tag)
    }

    /// Finds out why a message was not in its sender's sync slots.
    #[inline(never)]
    fn missed(&mut self, (round, from): (usize, usize), tag: Tag) -> Result<WorkStatus> {
        let (sync_slots, peer) =
            (self.sync_slots(from).expect("it is on this node"), self.pe_set.pe(from));
        let (is_closed, number) =
            (sync_slots.is_closed(), |round: usize| self.base + 1 + round as u64);
        let cell =
            |round| Some(sync_slots.cell(number(round))).filter(|cell| cell.holds(number(round)));
        let differs =
            |&round: &usize| cell(round).is_some_and(|cell| cell.tag() != tag.at_step(round));
        match [0, round].into_iter().find(differs) {
            None if !is_closed || cell(round).is_some() => {}
            found => {
                let round = found.unwrap_or(round);
                return Err(sync_slots.disagreement(peer, number(round), tag.at_step(round)));
            }
        }
        // No message of this round takes the network, but a probe with another tag may have come.
        if self.network_sequence.is_some() {
            self.receive_off_node((round, from), tag, &mut [])
        } else {
            Ok(WorkStatus::AwaitingPeer(peer))
        }
    }

    #[inline(never)]
    fn receive_off_node(
        &mut self,
        (round, from): (usize, usize),
        tag: Tag,
        words: &mut [u64],
    ) -> Result<WorkStatus> {
        const FIRST_PROBE: Duration = Duration::from_millis(100);
        const NEXT_PROBE: Duration = Duration::from_secs(1);
        let ((network, envelope), peer, is_numbered) =
            (self.envelope(tag), self.pe_set.pe(from), self.team_slots.is_some());
        match network.try_receive(peer, envelope, round as u8, is_numbered) {
            Ok(Some(data)) if data.len() == size_of_val(words) => {
                Bytes::of_mut(words).copy_from(Bytes::of(&data));
                return Ok(WorkStatus::Done);
            }
            Ok(Some(_)) => return Err(Error::Malformed(peer)),
            Ok(None) => {}
            Err(Mismatch::Differs(peer, theirs)) => {
                return Err(Error::OutOfStep {
                    mine: tag.to_string(),
                    peer,
                    theirs: Tag(theirs).to_string(),
                });
            }
            Err(Mismatch::Closed { is_retired: true }) => {
                return Err(Error::PeerLeft { mine: tag.to_string(), peer });
            }
            Err(Mismatch::Closed { .. }) => return Err(Error::TeamBroken(peer)),
        }
        if is_numbered && self.sync_slots(from).is_none() {
            let (number, now) = (self.base + round as u64, network.now());
            self.probe = Some(match self.probe.filter(|probe| probe.0 == number) {
                Some((_, due)) if due <= now => {
                    network.probe(peer, envelope);
                    (number, now + NEXT_PROBE)
                }
                probe => probe.unwrap_or((number, now + FIRST_PROBE)),
            });
        }
        Ok(WorkStatus::AwaitingPeer(peer))
    }
}
