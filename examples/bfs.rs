//! Breadth-first search of a random directed graph whose vertices are distributed over the PEs.
//!
//! A PE claims a vertex with a compare-and-swap on its owner, and appends it to the owner's queue.
//! Owners take no part in that. Each PE then checks its depths against a search of its own.
//!
//! Usage: bfs [VERTICES]

#![forbid(unsafe_code)]

use farside::op;
use std::collections::VecDeque;
use std::error::Error;
use std::num::NonZero;

/// The depth of a vertex not yet reached. Depths count from 1, so that zeroed memory means unseen.
const UNSEEN: u32 = 0;

fn neighbours(vertex: usize, vertices: usize) -> impl Iterator<Item = usize> {
    (1..=4).map(move |edge: usize| {
        let mixed = (vertex * 4 + edge).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 16) % vertices
    })
}

fn search_alone(vertices: usize) -> Vec<u32> {
    let (mut depths, mut queue) = (vec![UNSEEN; vertices], VecDeque::from([(0, 1)]));
    while let Some((vertex, depth)) = queue.pop_front() {
        if depths[vertex] == UNSEEN {
            depths[vertex] = depth;
            queue.extend(neighbours(vertex, vertices).map(|next| (next, depth + 1)));
        }
    }
    depths
}

fn main() -> Result<(), Box<dyn Error>> {
    let vertices =
        std::env::args().nth(1).as_deref().unwrap_or("1000000").parse::<NonZero<usize>>()?.get();
    farside::run(|job| {
        let (me, pes) = (job.pe(), job.pes());
        let share = vertices.div_ceil(pes);
        let (mut depths, queue, queued) =
            (job.array::<u32>(share)?, job.array(share)?, job.cell(0)?);
        let visit = |vertex: usize, depth| {
            let owner = vertex % pes;
            if depths.on(owner).at(vertex / pes).compare_exchange(UNSEEN, depth).is_ok() {
                queue.on(owner).at(queued.on(owner).fetch_add(1)).put(vertex);
            }
        };

        if me == 0 {
            visit(0, 1);
        }
        let (mut done, mut depth) = (0, 1);
        loop {
            job.barrier()?;
            let frontier = queue.slice(done..queued.own().load()).own().to_vec();
            // This also keeps a fast PE from queueing more before all have taken their frontiers.
            if job.world().reduce_value(frontier.len(), op::sum)? == 0 {
                break;
            }
            (done, depth) = (done + frontier.len(), depth + 1);
            let reached = frontier.iter().flat_map(|&vertex| neighbours(vertex, vertices));
            reached.for_each(|vertex| visit(vertex, depth));
        }

        let expected = search_alone(vertices).into_iter().skip(me).step_by(pes);
        job.local(&mut depths, |depths| assert!(expected.zip(depths).all(|(a, b)| a == *b)))?;
        let (reached, levels) = (job.world().reduce_value(done, op::sum)?, depth - 1);
        if me == 0 {
            println!("{reached} of {vertices} vertices in {levels} levels on {pes} PEs, correct");
        }
        Ok(())
    })
}
