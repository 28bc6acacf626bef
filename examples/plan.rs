//! Sums every PE's row by passing the rows around a ring, as a plan that runs while the PE is free to compute.
#![forbid(unsafe_code)]

use farside::{Plan, SignalOp, op};

const LEN: usize = 512;
const LAPS: usize = 100;

fn main() -> farside::Result<()> {
    farside::run(|job| {
        let (me, pes) = (job.pe(), job.pes());
        let (next, previous) = ((me + 1) % pes, (me + pes - 1) % pes);
        let (row, inbox, total) = (job.array::<usize>(LEN)?, job.array(LEN)?, job.array(LEN)?);
        let (arrived, credits) = (job.signal()?, job.signal()?);
        row.own().put(0, &[me + 1; LEN]);
        job.quiet();

        let mut plan = Plan::new(job.world());
        // Run k sends once the next PE has emptied its inbox k times.
        plan.wait(&credits, 0, 1).put_with_signal(&inbox, &row, &arrived, SignalOp::Add(1), next);
        // It adds the row that arrives, and keeps that row to send in the next run.
        plan.wait(&arrived, 1, 1).reduce_local(&total, &inbox, op::sum).get(&row, &inbox, me);
        plan.send_signal(&credits, SignalOp::Add(1), previous);
        farside::nonblocking(|scope| {
            let request = scope.start(&plan, LAPS * pes);
            // The PE could compute here.
            request.wait()
        })?;

        assert_eq!(total.own().to_vec(), [LAPS * pes * (pes + 1) / 2; LEN]);
        if me == 0 {
            println!("{LAPS} laps of {pes} PEs, correct");
        }
        Ok(())
    })
}
