//! A back end as start-up uses it, before the protocol takes it over.

use super::{Endpoint, Ticket, Transport, Worker, WorkerEvent};
use crate::bootstrap::Messenger;
use crate::error::{Error, Result};
use crate::pe::Pe;
use std::collections::{BTreeMap, VecDeque};
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// How many sends may be outstanding.
const WINDOW: usize = 16;

/// A back end and its first worker.
type BackEnd = (Arc<dyn Transport>, Box<dyn Worker>);

pub struct StartupNetwork {
    back_end: BackEnd,
    endpoints: BTreeMap<Pe, Endpoint>,
    queued: VecDeque<(Pe, Vec<u8>)>,
    /// If start-up fails, these messages are not freed, since the back end may still read them.
    started: VecDeque<(Pe, Ticket, ManuallyDrop<Vec<u8>>)>,
}

impl From<BackEnd> for StartupNetwork {
    fn from(back_end: BackEnd) -> Self {
        let (endpoints, queued, started) = Default::default();
        Self { back_end, endpoints, queued, started }
    }
}

impl StartupNetwork {
    pub fn into_back_end(self) -> BackEnd {
        self.back_end
    }
}

fn lost(peer: Pe) -> impl Fn(Error) -> Error {
    move |error| Error::PeerLost { peer, cause: error.to_string() }
}

impl Messenger for StartupNetwork {
    fn kind(&self) -> String {
        self.back_end.0.kind()
    }

    fn address(&mut self) -> Result<Vec<u8>> {
        self.back_end.1.address()
    }

    fn max_message(&self) -> usize {
        self.back_end.0.abilities().max_message
    }

    unsafe fn connect(&mut self, pe: Pe, address: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        let endpoint = unsafe { self.back_end.1.connect(address) };
        self.back_end.0.check_health()?;
        self.endpoints.insert(pe, endpoint.map_err(lost(pe))?);
        Ok(())
    }

    fn send(&mut self, to: Pe, message: Vec<u8>) {
        self.queued.push_back((to, message));
    }

    fn poll(&mut self, arrived: &mut Vec<Vec<u8>>) -> Result<bool> {
        let (worker, mut events) = (&mut self.back_end.1, Vec::new());
        while self.started.len() < WINDOW
            && let Some((to, message)) = self.queued.pop_front()
        {
            // SAFETY: `started` keeps the message until the send is complete.
            let ticket = unsafe { worker.send(self.endpoints[&to], &message) }.map_err(lost(to))?;
            self.started.push_back((to, ticket, ManuallyDrop::new(message)));
        }
        let mut has_moved = worker.progress(&mut events)? | !events.is_empty();
        for event in events {
            match event {
                WorkerEvent::Message(message) => arrived.push(message),
                WorkerEvent::Lost(endpoint, cause) => {
                    if let Some((&peer, _)) = self.endpoints.iter().find(|to| *to.1 == endpoint) {
                        return Err(Error::PeerLost { peer, cause });
                    }
                }
            }
        }
        while let Some(&(to, ticket, _)) = self.started.front()
            && worker.test(ticket).map_err(lost(to))?
        {
            drop(self.started.pop_front().map(|(.., message)| ManuallyDrop::into_inner(message)));
            has_moved = true;
        }
        Ok(has_moved)
    }

    fn is_sending(&self) -> bool {
        !self.queued.is_empty() || !self.started.is_empty()
    }
}
