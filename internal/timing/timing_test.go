package timing

import "testing"

func TestMeasureIsTheMedianOfTheRecordedRounds(t *testing.T) {
	// The third warm-up sizes the loop: 0.05 s / 0.02 s + 1 = 3 calls a round.
	slowestRank := []float64{1, 0.04, 0.02, 7, 1, 6, 2, 5, 3, 4}
	calls, exchanges := 0, 0
	got, err := Measure(
		func() error { calls++; return nil },
		func(float64) (float64, error) { exchanges++; return slowestRank[(exchanges-1)/2], nil })
	if wantCalls := 1 + 1 + 2 + 7*3; err != nil || got != 4 || calls != wantCalls {
		t.Errorf("got %v, %v after %d calls; want 4 after %d", got, err, calls, wantCalls)
	}
}

func TestFormatBytes(t *testing.T) {
	for n, want := range map[int]string{0: "0 B", 1000: "1000 B", 1536 << 10: "1536 KiB", 64 << 20: "64 MiB", 1 << 40: "1024 GiB"} {
		if got := FormatBytes(n); got != want {
			t.Errorf("FormatBytes(%d) = %q, want %q", n, got, want)
		}
	}
}
