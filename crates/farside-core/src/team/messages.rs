//! How the members of a call sequence hear from each other. Within a node a member publishes an entry in its own sync
//! slots. Between nodes it sends an active message.
//!
//! Members that make different calls must get an error, not a hang. So on a node every member publishes
//! its call's tag in the first round, whether or not it has anything to send. An active message carries
//! the tag, and a member that has waited long for one sends a probe with its own tag.

use super::slot_table::TeamSlots;
use super::sync_slots::SyncSlots;
use super::tag::Tag;
use crate::error::{Error, Result};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::pe::PeSet;
use crate::progress::agent::{Effort, WorkStatus};
use crate::progress::waiter::Wait;
use crate::protocol::{Envelope, Mismatch, Network};
use crate::schedule::Channel;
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
    /// When it will next probe, if it is waiting for a message.
    probe: Option<Instant>,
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
        (self.base, self.published, self.probe) = (0, 0, None);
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
    fn publish_once(&mut self, round: usize, tag: Tag, words: &[u64]) {
        let number = self.base + 1 + round as u64;
        if self.published < number {
            self.published = number;
            if let Some(own) = self.sync_slots(self.rank) {
                own.publish(number, tag.at_step(round), words);
            }
        }
    }

    fn envelope(&self, tag: Tag) -> (&Network, Envelope) {
        let (network, sequence) = self.network_sequence.as_ref().expect("the team spans nodes");
        (network, Envelope { sequence: *sequence, base: self.base, tag: tag.0 })
    }

    /// Publishes this member's entry of a round.
    #[inline(always)]
    pub fn publish(&mut self, round: usize, tag: Tag, words: &[u64]) {
        if round > 0 {
            self.publish_once(0, tag, &[]);
        }
        self.publish_once(round, tag, words);
        // Only a blocking call sleeps on an event count, and on one node that has no schedule.
        if let (Some(_), Some((team_slots, _))) = (&self.network_sequence, &self.team_slots) {
            team_slots.waiter().notify_own();
        }
    }

    /// Reads the entry of a round that a member on this node publishes.
    #[inline(always)]
    pub fn read(
        &mut self,
        (round, from): (usize, usize),
        tag: Tag,
        words: &mut [u64],
        effort: Effort,
    ) -> Result<WorkStatus> {
        self.publish_once(0, tag, &[]);
        let number = self.base + 1 + round as u64;
        let (team_slots, which) =
            self.team_slots.as_ref().expect("its layout has a node of several members");
        let cell = team_slots.pair(from)[*which].cell(number);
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

    /// Finds out why an entry was not in a peer's sync slots.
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
        // A message or a probe with another tag may have come from another node.
        if self.network_sequence.is_some() {
            self.take(from, None, tag)?;
        }
        Ok(WorkStatus::AwaitingPeer(peer))
    }

    /// Sends a message. If another to the same member follows at once, this `has_more`, and the two travel together.
    #[inline(never)]
    pub fn send(
        &mut self,
        (to, channel): (usize, Channel),
        tag: Tag,
        data: Bytes<Read>,
        has_more: bool,
    ) {
        self.publish_once(0, tag, &[]);
        let (network, envelope) = self.envelope(tag);
        network.send(self.pe_set.pe(to), (envelope, channel as u8), data, has_more);
    }

    /// Fills `dest` from a member's next message, if that has come.
    #[inline(never)]
    pub fn receive(
        &mut self,
        (from, channel): (usize, Channel),
        tag: Tag,
        dest: Bytes<Write>,
    ) -> Result<WorkStatus> {
        const FIRST_PROBE: Duration = Duration::from_millis(100);
        const NEXT_PROBE: Duration = Duration::from_secs(1);
        self.publish_once(0, tag, &[]);
        let peer = self.pe_set.pe(from);
        match self.take(from, Some(channel), tag)? {
            Some(data) if data.len() == dest.len() => {
                dest.copy_from(Bytes::of(&data));
                self.probe = None;
                return Ok(WorkStatus::Done);
            }
            Some(_) => return Err(Error::Malformed(peer)),
            None if self.team_slots.is_none() => {}
            None => {
                let (network, envelope) = self.envelope(tag);
                let now = network.now();
                self.probe = Some(match self.probe {
                    Some(due) if due <= now => {
                        network.probe(peer, envelope);
                        now + NEXT_PROBE
                    }
                    due => due.unwrap_or(now + FIRST_PROBE),
                });
            }
        }
        Ok(WorkStatus::AwaitingPeer(peer))
    }

    /// Takes a member's next message on a channel. If there is none, it looks for signs that none will come.
    fn take(&self, from: usize, channel: Option<Channel>, tag: Tag) -> Result<Option<Vec<u8>>> {
        let ((network, envelope), peer) = (self.envelope(tag), self.pe_set.pe(from));
        let channel = channel.map(|channel| channel as u8);
        network.try_receive(peer, (envelope, channel), self.team_slots.is_some()).map_err(
            |mismatch| match mismatch {
                Mismatch::Differs(peer, theirs) => Error::OutOfStep {
                    mine: tag.to_string(),
                    peer,
                    theirs: Tag(theirs).to_string(),
                },
                Mismatch::Closed { is_retired: true } => {
                    Error::PeerLeft { mine: tag.to_string(), peer }
                }
                Mismatch::Closed { .. } => Error::TeamBroken(peer),
            },
        )
    }
}
