//! The Rust API for CUDA streams, on any number of PEs.

use farside::cuda::Gpu;
use farside::{ErrorKind, Plan, SignalOp, op};

fn main() -> farside::Result<()> {
    farside::run(|job| {
        let (me, pes, world) = (job.pe(), job.pes(), job.world());
        let (next, previous) = ((me + 1) % pes, (me + pes - 1) % pes);
        let (words, arrived, count) =
            (job.array::<usize>(3 * pes)?, job.signal()?, job.cell(0u64)?);
        let gpu = Gpu::new(job, Some(0), 0, 1 << 20)?;
        assert_eq!(Gpu::new(job, None, 0, 0).unwrap_err().kind(), ErrorKind::Gpu);
        assert_eq!(gpu.array::<u8>(2 << 20).unwrap_err().kind(), ErrorKind::OutOfMemory);
        let (device, mut plan) = (gpu.array::<usize>(3 * pes)?, Plan::new(world));
        plan.atomic(&count, farside::AtomicOp::add(1), next);
        words.own().put(0, &[me + 1]);

        gpu.on_default_stream(|stream| {
            let [first, second, third] =
                [0, 1, 2].map(|part| device.slice(part * pes..(part + 1) * pes));
            stream.put_with_signal(
                device.slice(0..1),
                words.slice(..1),
                &arrived,
                SignalOp::Add(1),
                next,
            )?;
            stream.wait_for(&arrived, 1)?;
            stream.fcollect(world, second, device.slice(0..1))?;
            stream.alltoall(world, third, second)?;
            stream.reduce(world, first, second, op::sum)?;
            stream.get(&words, &device, me)?;
            assert_eq!(
                stream.put(&words, &words, pes).unwrap_err().kind(),
                ErrorKind::InvalidInput
            );
            stream.start(&plan, 3)
        })?;
        let gathered: Vec<_> = (0..pes).map(|pe| (pe + pes - 1) % pes + 1).collect();
        let expected =
            [gathered.iter().map(|word| word * pes).collect(), gathered, vec![previous + 1; pes]];
        assert_eq!(words.own().to_vec(), expected.concat());
        job.barrier()?;
        assert_eq!(count.own().load(), 3);

        gpu.on_default_stream(|stream| {
            stream.broadcast(world, words.slice(..1), device.slice(2 * pes..2 * pes + 1), 0)?;
            stream.send_signal(&arrived, SignalOp::Set(7), next)?;
            stream.barrier(world)
        })?;
        assert_eq!((words.own().at(0).get(), arrived.value()), (pes, 7));
        job.barrier()?;
        gpu.put(device.slice(..2), &[me, 5], next)?;
        job.barrier()?;
        let mut got = [0; 2];
        gpu.get(&mut got, device.slice(..2), previous)?;
        assert_eq!(got, [(previous + pes - 1) % pes, 5]);
        gpu.free(device)?;
        if me == 0 {
            println!("passed");
        }
        Ok(())
    })
}
