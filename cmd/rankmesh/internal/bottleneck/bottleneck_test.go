package bottleneck

import (
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
)

const ms = time.Millisecond

// A job is a simulated one: in each step every rank computes, and then all make
// a collective.
type job struct {
	ranks, steps int
	compute      func(rank, step int) time.Duration
	// transfer is how long the collective lasts on a rank once all have arrived.
	transfer func(rank int) time.Duration
	// runsAhead marks ranks that wait for nobody, like the leaves of a reduce.
	runsAhead []int
}

func computing(times ...time.Duration) func(rank, step int) time.Duration {
	return func(rank, _ int) time.Duration { return times[rank] }
}

type interval struct{ begin, end time.Duration }

func (j job) run() (calls [][]interval, now time.Duration) {
	calls = make([][]interval, j.ranks)
	clocks := make([]time.Duration, j.ranks)
	for step := range j.steps {
		for rank := range clocks {
			clocks[rank] += j.compute(rank, step)
		}
		last := slices.Max(clocks)
		for rank, begin := range clocks {
			if !slices.Contains(j.runsAhead, rank) {
				clocks[rank] = last + 2*ms
			}
			if j.transfer != nil {
				clocks[rank] = last + j.transfer(rank)
			}
			calls[rank] = append(calls[rank], interval{begin, clocks[rank]})
		}
	}
	return calls, slices.Min(clocks)
}

// members records the job as ranks do, each with a wall clock of its own.
func (j job) members() []Member {
	calls, now := j.run()
	members := make([]Member, j.ranks)
	for rank := range members {
		origin := time.Unix(1e9+1000*int64(rank), 0)
		r := &pb.GetRecordResponse{Epoch: 1, Time: timestamppb.New(origin.Add(now))}
		sample := func(at time.Duration) {
			var inCalls time.Duration
			var begun uint64
			for _, c := range calls[rank] {
				if c.begin < at {
					inCalls, begun = inCalls+min(c.end, at)-c.begin, begun+1
				}
			}
			if n := len(r.Samples); n == 0 || at == now || r.Samples[n-1].GetCalls() != begun || at-100*ms < calls[rank][begun-1].end {
				r.Samples = append(r.Samples, &pb.SampleView{
					Age: durationpb.New(now - at), InCalls: durationpb.New(inCalls), Calls: begun, WorldCalls: begun, Steps: begun,
				})
			}
		}
		for at := calls[rank][0].end + time.Duration(rank+1)*7*ms; at < now; at += 100 * ms {
			sample(at)
		}
		sample(now)
		for i, c := range calls[rank] {
			if c.end <= now {
				r.Events = append(r.Events, &pb.EventView{
					Epoch: 1, Sequence: uint64(i + 1), Size: int32(j.ranks),
					Begin: timestamppb.New(origin.Add(c.begin)), Elapsed: durationpb.New(c.end - c.begin),
				})
			}
		}
		members[rank] = Member{Node: "node-" + strconv.Itoa(rank), Record: r}
	}
	return members
}

func near(got, want float64) bool { return math.Abs(got-want) <= 0.02*max(1, want) }

func TestSlowRank(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	jitter := func(_, _ int) time.Duration { return 10*ms + time.Duration(random.Int64N(int64(20*ms))) }
	for name, c := range map[string]struct {
		job
		want []int
	}{
		"balanced":  {job{ranks: 4, steps: 100, compute: computing(20*ms, 20*ms, 20*ms, 20*ms)}, nil},
		"alone":     {job{ranks: 1, steps: 100, compute: computing(20 * ms)}, nil},
		"5% slower": {job{ranks: 4, steps: 100, compute: computing(20*ms, 21*ms, 20*ms, 20*ms)}, nil},
		"1.5 times": {job{ranks: 4, steps: 100, compute: computing(20*ms, 20*ms, 30*ms, 20*ms)}, []int{2}},
		"1.5 times, with long calls": {job{ranks: 4, steps: 100, compute: computing(20*ms, 20*ms, 30*ms, 20*ms), transfer: func(int) time.Duration {
			return 120 * ms
		}}, []int{2}},
		"8% slower":           {job{ranks: 4, steps: 100, compute: computing(100*ms, 108*ms, 100*ms, 100*ms)}, nil},
		"one of two":          {job{ranks: 2, steps: 100, compute: computing(30*ms, 20*ms)}, []int{0}},
		"two alike":           {job{ranks: 4, steps: 100, compute: computing(20*ms, 80*ms, 20*ms, 80*ms)}, []int{1, 3}},
		"slow, but waiting":   {job{ranks: 4, steps: 100, compute: computing(20*ms, 40*ms, 20*ms, 80*ms)}, []int{3}},
		"one has little work": {job{ranks: 4, steps: 100, compute: computing(ms, 20*ms, 20*ms, 20*ms)}, nil},
		"steps of a minute":   {job{ranks: 3, steps: 30, compute: computing(time.Minute, 90*time.Second, time.Minute)}, []int{1}},
		"each in turn":        {job{ranks: 4, steps: 300, compute: jitter}, nil},
		"one pause": {job{ranks: 4, steps: 200, compute: func(rank, step int) time.Duration {
			if rank == 1 && step == 90 {
				return time.Second
			}
			return 20 * ms
		}}, nil},
		"slow a minute ago": {job{ranks: 4, steps: 600, compute: func(rank, step int) time.Duration {
			if rank == 1 && step < 300 {
				return time.Second
			}
			return 200 * ms
		}}, nil},
		// Rank 3 leaves each call last, and so arrives last at the next.
		"late from the call before": {job{ranks: 4, steps: 100, compute: computing(20*ms, 20*ms, 20*ms, 20*ms), transfer: func(rank int) time.Duration {
			return time.Duration(rank*rank) * 10 * ms
		}}, nil},
	} {
		v := Find(c.members())
		if wantKind := map[bool]string{true: None, false: SlowRank}[c.want == nil]; v.Kind != wantKind || !slices.Equal(v.Ranks, c.want) || v.Window == 0 {
			t.Errorf("%s: got %+v, want the ranks %v", name, v, c.want)
		}
	}
}

func TestRanksThatRunAheadAreNotSlow(t *testing.T) {
	v := Find(job{ranks: 4, steps: 400, compute: computing(10*ms, 10*ms, 40*ms, 10*ms), runsAhead: []int{1, 2, 3}}.members())
	if v.Kind != SlowRank || !slices.Equal(v.Ranks, []int{2}) {
		t.Errorf("got %+v", v)
	}
}

func TestFigures(t *testing.T) {
	v := Find(job{ranks: 4, steps: 200, compute: computing(20*ms, 20*ms, 80*ms, 20*ms), transfer: func(int) time.Duration { return 20 * ms }}.members())
	fast, slow := v.Shares[0], v.Shares[2]
	if !near(v.Share, 0.6) || !near(v.StepsPerSecond, 10) || !near(v.Mean.Waiting, 0.45) ||
		!near(fast.Computing, 0.2) || !near(fast.Communicating, 0.2) || !near(fast.Waiting, 0.6) ||
		!near(slow.Computing, 0.8) || !near(slow.Communicating, 0.2) || !near(slow.Waiting, 0) {
		t.Errorf("got %+v, with %+v and %+v", v, fast, slow)
	}

	// No rank is slow here, yet the time is lost in waiting and not in the network.
	v = Find(job{ranks: 4, steps: 400, compute: func(rank, step int) time.Duration {
		if step%4 == rank {
			return 48 * ms
		}
		return 8 * ms
	}}.members())
	if v.Kind != None || !near(v.Mean.Communicating, 0.04) || !near(v.Mean.Waiting, 0.6) {
		t.Errorf("with a straggler in turn: %+v", v)
	}
}

func TestRanksWithoutRecords(t *testing.T) {
	for name, c := range map[string]struct {
		compute []time.Duration
		want    []int
	}{
		"a fast one":                   {[]time.Duration{20 * ms, 20 * ms, 80 * ms, 20 * ms}, []int{2}},
		"the slow one":                 {[]time.Duration{80 * ms, 20 * ms, 20 * ms, 20 * ms}, nil},
		"one that a slow one waits on": {[]time.Duration{80 * ms, 20 * ms, 40 * ms, 20 * ms}, nil},
	} {
		members := job{ranks: 4, steps: 100, compute: computing(c.compute...)}.members()
		members[0].Record = nil
		if v := Find(members); !slices.Equal(v.Ranks, c.want) || v.Shares[0] != nil || v.Shares[1] == nil {
			t.Errorf("%s: got %+v", name, v)
		}
	}
}

func TestRanksThatReportNoSteps(t *testing.T) {
	members := job{ranks: 2, steps: 100, compute: computing(98*ms, 98*ms)}.members()
	for _, s := range members[0].Record.GetSamples() {
		s.Steps = 0
	}
	if v := Find(members); math.Round(v.StepsPerSecond) != 10 {
		t.Errorf("got %+v", v)
	}
}

func TestTooLittleToJudge(t *testing.T) {
	still := &pb.GetRecordResponse{Samples: []*pb.SampleView{{Age: durationpb.New(time.Hour)}, {}}}
	for name, members := range map[string][]Member{
		"nobody":      nil,
		"no records":  {{}, {}},
		"no samples":  {{Record: new(pb.GetRecordResponse)}},
		"no calls":    {{Record: still}, {Record: still}},
		"a few steps": job{ranks: 2, steps: 4, compute: computing(20*ms, 80*ms)}.members(),
	} {
		if v := Find(members); v.Kind != None || v.Window != 0 {
			t.Errorf("%s: got %+v", name, v)
		}
	}
}

// A traffic is a flow of 10 MB a second that is backlogged for a share of the time.
type traffic struct {
	from, to int
	backlog  float64
}

// heartbeats, as a backlog, stands for a flow that carries next to nothing.
const heartbeats = -1

func allToAll(backlog func(from, to int) float64) (flows []traffic) {
	for from := range 4 {
		for to := range 4 {
			if from != to {
				flows = append(flows, traffic{from, to, backlog(from, to)})
			}
		}
	}
	return flows
}

func when(slow bool) float64 { return map[bool]float64{true: 0.8, false: 0.02}[slow] }

func TestSlowLink(t *testing.T) {
	for name, c := range map[string]struct {
		flows    []traffic
		nodes    string
		slowRank bool
		want     []int
		megabits float64
	}{
		"a healthy ring":     {flows: []traffic{{0, 1, 0}, {1, 2, 0.1}, {2, 3, 0}, {3, 0, 0}}},
		"a few samples":      {flows: []traffic{{0, 1, 0}, {1, 2, 0.2}, {2, 3, 0}, {3, 0, 0}}, megabits: 400},
		"one link of a ring": {flows: []traffic{{0, 1, 0}, {1, 2, 0.8}, {2, 3, 0}, {3, 0, 0}}, want: []int{1, 2}, megabits: 100},
		"a ring, with acknowledgements behind the slow host's data and heartbeats between all": {
			flows: allToAll(func(from, to int) float64 {
				if to != (from+1)%4 {
					return heartbeats
				}
				return when(from == 2 || to == 2)
			}), want: []int{2}, megabits: 100,
		},
		"all links alike":   {flows: []traffic{{0, 1, 0.8}, {1, 2, 0.8}, {2, 3, 0.8}, {3, 0, 0.8}}, megabits: 100},
		"a sender":          {flows: allToAll(func(from, _ int) float64 { return when(from == 2) }), want: []int{2}, megabits: 300},
		"a receiver":        {flows: allToAll(func(_, to int) float64 { return when(to == 2) }), want: []int{2}, megabits: 300},
		"a host, both ways": {flows: allToAll(func(from, to int) float64 { return when(from == 2 || to == 2) }), want: []int{2}, megabits: 300},
		"a pair, one way":   {flows: allToAll(func(from, to int) float64 { return when(from == 3 && to == 1) }), want: []int{3, 1}, megabits: 100},
		"a star's root sends to three at once": {
			flows: []traffic{{0, 1, 0.75}, {0, 2, 0.75}, {0, 3, 0.75}, {1, 0, 0.25}, {2, 0, 0.25}, {3, 0, 0.25}}, megabits: 320,
		},
		"links inside nodes are faster": {flows: []traffic{{0, 1, 0}, {1, 2, 0.8}, {2, 3, 0}, {3, 0, 0.8}}, nodes: "aabb", megabits: 100},
		"all on one node":               {flows: []traffic{{0, 1, 0}, {1, 2, 0.8}, {2, 3, 0}, {3, 0, 0}}, nodes: "aaaa", want: []int{1, 2}, megabits: 100},
		"a rank is slow to read":        {flows: []traffic{{0, 1, 0}, {1, 2, 0.8}, {2, 3, 0}, {3, 0, 0}}, slowRank: true, want: []int{2}},
		"peers that do not exist":       {flows: []traffic{{0, -1, 0.8}, {1, 4, 0.8}}},
	} {
		j, kind := job{ranks: 4, steps: 100, compute: computing(20*ms, 20*ms, 20*ms, 20*ms)}, SlowLink
		if c.slowRank {
			j.compute, kind = computing(20*ms, 20*ms, 80*ms, 20*ms), SlowRank
		} else if c.want == nil {
			kind = None
		}
		members := j.members()
		for i, node := range c.nodes {
			members[i].Node = string(node)
		}
		const window = 10 * time.Second
		for _, f := range c.flows {
			r, backlogged := members[f.from].Record, time.Duration(f.backlog*float64(window))
			bytes := uint64(100e6)
			if f.backlog == heartbeats {
				bytes, backlogged = 1000, 0
			}
			r.FlowWindow, r.Backlogged = durationpb.New(window), durationpb.New(max(backlogged, r.GetBacklogged().AsDuration()))
			r.Flows = append(r.Flows, &pb.FlowView{Peer: new(int32(f.to)), Bytes: bytes, Backlogged: durationpb.New(backlogged)})
		}
		if v := Find(members); v.Kind != kind || !slices.Equal(v.Ranks, c.want) || !near(v.Rate*8e-6, c.megabits) {
			t.Errorf("%s: got %+v, want the %s %v at %v Mbit/s", name, v, kind, c.want, c.megabits)
		}
	}
}
