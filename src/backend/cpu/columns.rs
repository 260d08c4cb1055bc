//! Rearrangements of one row. They cost too little to need a faster form than their definitions.

pub(super) fn broadcast(x: &[f32], each: usize, out: &mut [f32]) {
    out.chunks_mut(each).zip(x.iter().cycle()).for_each(|(copies, &number)| copies.fill(number));
}

pub(super) fn reduce(x: &[f32], each: usize, out: &mut [f32]) {
    out.fill(0.0);
    for copy in x.chunks(each * out.len()) {
        out.iter_mut().zip(copy.chunks(each)).for_each(|(sum, terms)| *sum += terms.iter().sum::<f32>());
    }
}

pub(super) fn join(a: &[f32], b: &[f32], heads: usize, out: &mut [f32]) {
    let parts = a.chunks(a.len() / heads).zip(b.chunks(b.len() / heads));
    for (head, (a, b)) in out.chunks_mut(out.len() / heads).zip(parts) {
        head[..a.len()].copy_from_slice(a);
        head[a.len()..].copy_from_slice(b);
    }
}
