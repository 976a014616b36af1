package timing

import (
	"slices"
	"testing"
)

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

func TestALimitGivesSlowCallsFewerRounds(t *testing.T) {
	calls := 0
	measure := func() (float64, error) {
		return Measure(func() error { calls++; return nil }, func(float64) (float64, error) { return 0.04, nil })
	}
	t.Setenv(LimitVariable, "0.1")
	if got, err := measure(); err != nil || got != 0.04 || calls != 1+3 {
		t.Errorf("got %v, %v after %d calls; want 0.04 after a warm-up and 3", got, err, calls)
	}
	t.Setenv(LimitVariable, "NaN")
	if _, err := measure(); err == nil {
		t.Error("a limit of NaN was accepted")
	}
}

func TestFormatBytes(t *testing.T) {
	for n, want := range map[int]string{0: "0 B", 1000: "1000 B", 1536 << 10: "1536 KiB", 64 << 20: "64 MiB", 1 << 40: "1024 GiB"} {
		if got := FormatBytes(n); got != want {
			t.Errorf("FormatBytes(%d) = %q, want %q", n, got, want)
		}
	}
}

func TestComparedCallsTakeTheirRoundsInTurn(t *testing.T) {
	var order []int
	calls := []func() error{
		func() error { order = append(order, 0); return nil },
		func() error { order = append(order, 1); return nil },
	}
	// The first takes a second per call and the second two, so a round is one call.
	got, err := MeasureInTurn(calls, func(float64) (float64, error) {
		if len(order) == 0 {
			return 0, nil
		}
		return float64(1 + order[len(order)-1]), nil
	})
	if err != nil || !slices.Equal(got, []float64{1, 2}) {
		t.Errorf("got %v, %v; want [1 2]", got, err)
	}
	if want := slices.Repeat([]int{0, 1}, warmUps+rounds); !slices.Equal(order, want) {
		t.Errorf("the calls came in the order %v, want %v", order, want)
	}
}
