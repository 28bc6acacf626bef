//! Passes a token round a ring of any number of PEs. Each adds its own number before passing it on.

#![forbid(unsafe_code)]

use farside::SignalOp;

const LAPS: u64 = 1000;

fn main() -> farside::Result<()> {
    farside::run(|job| {
        let (me, pes) = (job.pe(), job.pes());
        let (inbox, arrivals) = (job.array::<u64>(1)?, job.signal()?);
        let pass = |token: u64| {
            let next = inbox.on((me + 1) % pes);
            next.put_with_signal(0, &[token + me as u64 + 1], &arrivals, SignalOp::Add(1));
        };

        let mut token = 0;
        for lap in 1..=LAPS {
            if me == 0 {
                pass(token);
            }
            // Seeing the signal means that the token which came with it is there.
            arrivals.wait_for(lap);
            token = inbox.own().at(0).get();
            if me != 0 {
                pass(token);
            }
        }

        if me == 0 {
            assert_eq!(token, LAPS * (1..=pes as u64).sum::<u64>());
            println!("{LAPS} laps of {pes} PEs: the token is {token}, correct");
        }
        Ok(())
    })
}
