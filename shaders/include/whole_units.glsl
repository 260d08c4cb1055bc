// For formats whose units are 32 consecutive columns.
uint run_column(uint unit, uint run) {
    return unit * 32 + run * 16;
}
