//! What a third party's backend is given, and how it can test itself.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use vkinfer::{
    DType, Model, ModelFile, Source,
    backend::{
        Backend,
        conformance::{self, Check, CheckOptions},
        cpu::CpuBackend,
    },
    graph::Op,
};

use crate::{
    command_line::Desk,
    compat::run_example,
    support::{assert_mentions, devices::Altered, families::Family, options, tiny::Tiny},
};

fn checks(backend: &dyn Backend) -> Vec<Check> {
    let mut options = CheckOptions::default();
    options.dtypes = Some(vec![DType::F16, DType::Q4_K]);
    let mut checks = Vec::new();
    conformance::check(backend, &options, |check| checks.push(check)).unwrap();
    checks
}

#[test]
fn right_backends_conform() {
    let checks = checks(&CpuBackend::new());
    assert!(checks.len() > 50);
    checks.iter().for_each(|check| assert!(check.passed, "{check:?}"));
    let printed = run_example(&Desk::new(), "own_backend", &["check"]);
    assert!(printed.strip_suffix(" cases passed\n").unwrap().parse::<usize>().unwrap() > 50, "{printed}");
}

#[test]
fn a_backend_that_ignores_the_position_does_not_conform() {
    let checks = checks(&*Altered::card(1 << 30, |it| it.forgets_position = true));
    let passed = |start| Vec::from_iter(checks.iter().filter(|it| it.case.starts_with(start)).map(|it| it.passed));
    assert!(passed("rope").contains(&false) && passed("attention").contains(&false));
    assert!(passed("product").contains(&true) && !passed("product").contains(&false));
}

#[test]
fn a_model_that_needs_more_than_a_backend_has_is_refused_before_a_byte_moves() {
    let refusal = |source: &dyn Fn() -> Source, lacks: fn(&Op) -> bool| {
        let card: Arc<Altered> = Altered::card(1 << 30, |it| it.lacks = lacks);
        let options = options(std::slice::from_ref(&card));
        let planned = ModelFile::open(source()).unwrap().plan(&options).unwrap_err().to_string();
        assert_eq!(Model::load(source(), &options).unwrap_err().to_string(), planned);
        assert_eq!((card.allocated.load(Relaxed), card.compiled.load(Relaxed)), (0, 0));
        planned
    };
    let tiny = || Source::memory(Tiny::usual().gguf().bytes());
    let in_bytes = |op: &Op| matches!(op, Op::MatMul { weight, .. } if weight.dtype == DType::Q8_0);
    assert_mentions(
        refusal(&tiny, in_bytes),
        &["CPU cannot compute MatMul with weights in Q8_0", "llama", "another device"],
    );
    assert_mentions(refusal(&tiny, |op| matches!(op, Op::TopK { .. })), &["TopK"]);
    let mixtral = Family::named("mixtral");
    assert_mentions(refusal(&|| mixtral.folder.path().into(), |op| matches!(op, Op::Mixture { .. })), &["Mixture"]);
}
