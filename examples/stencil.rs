//! Heat spreading over a square plate whose edges are held at zero.
//!
//! Each PE keeps a band of rows in ordinary vectors. Its first and last rows go to its neighbours
//! through channels, and are used where they arrive. The loop has no barrier.
//!
//! The plate starts as one sine arch in each direction. Every step shrinks that shape by a known
//! factor, so the program can check each point of its answer.
//!
//! Usage: stencil [SIDE [STEPS]]

#![forbid(unsafe_code)]

use farside::op;
use std::error::Error;

fn relax(out: &mut [f64], above: &[f64], row: &[f64], below: &[f64]) {
    for (((out, across), up), down) in
        out[1..].iter_mut().zip(row.windows(3)).zip(&above[1..]).zip(&below[1..])
    {
        *out = (across[0] + across[2] + up + down) / 4.0;
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |index, default| std::env::args().nth(index).map_or(Ok(default), |a| a.parse());
    let (side, steps): (usize, usize) = (argument(1, 512)?, argument(2, 2000)?);
    farside::run(|job| {
        let (me, pes, width) = (job.pe(), job.pes(), side + 2);
        if side < pes {
            return Err(format!("a side of {side} leaves some of the {pes} PEs no row").into());
        }
        let (mut to_above, mut from_below) = job.channel(width, 2, me.checked_sub(1))?;
        let (mut to_below, mut from_above) =
            job.channel(width, 2, (me + 1 < pes).then_some(me + 1))?;

        let angle = std::f64::consts::PI / (side + 1) as f64;
        let arch = |i: usize| if i > side { 0.0 } else { (i as f64 * angle).sin() };
        let start: Vec<Vec<f64>> = (side * me / pes..side * (me + 1) / pes)
            .map(|i| (0..width).map(|j| arch(i + 1) * arch(j)).collect())
            .collect();
        let (mut now, mut next, edge) = (start.clone(), start.clone(), vec![0.0; width]);

        for _ in 0..steps {
            for (sender, row) in [(&mut to_above, &now[0]), (&mut to_below, &now[now.len() - 1])] {
                sender.as_mut().map(|sender| sender.send(row)).transpose()?;
            }
            let top = from_above.as_mut().map(|receiver| receiver.recv()).transpose()?;
            let bottom = from_below.as_mut().map(|receiver| receiver.recv()).transpose()?;
            let (top, bottom) =
                (top.as_deref().unwrap_or(&edge), bottom.as_deref().unwrap_or(&edge));
            for (i, out) in next.iter_mut().enumerate() {
                let above = if i == 0 { top } else { &now[i - 1] };
                relax(out, above, &now[i], now.get(i + 1).map_or(bottom, Vec::as_slice));
            }
            std::mem::swap(&mut now, &mut next);
        }

        let height = angle.cos().powf(steps as f64);
        let points = now.iter().flatten().zip(start.iter().flatten());
        let error = points.map(|(got, start)| (got - height * start).powi(2)).sum();
        let error = f64::sqrt(job.world().reduce_value(error, op::sum)?);
        assert!(error < 1e-9, "the answer is off by {error}");
        if me == 0 {
            println!(
                "{side} x {side} points, {steps} steps, {pes} PEs: error {error:.1e}, correct"
            );
        }
        Ok(())
    })
}
