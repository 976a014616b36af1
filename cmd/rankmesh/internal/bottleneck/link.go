package bottleneck

import (
	"cmp"
	"math"
	"slices"
	"strconv"

	"github.com/rankmesh/rankmesh/internal/recorder"
)

const (
	// A slow link is backlogged for at least minBacklog of the time, with a margin
	// of so many standard errors. Among the few samples of a young epoch, some
	// healthy flow would otherwise reach that share by chance.
	minBacklog, standardErrors = 0.15, 1.5
	// The other links carry at least this many times as much.
	minSpeedRatio = 2.5
	// unseenSamples is how much backlog sampling may have missed. It keeps a link
	// that carries little from counting as infinitely fast.
	unseenSamples = 1
	// A flow with less than this part of the largest one's bytes, such as one of
	// heartbeats and votes, says nothing about how fast links are.
	minTraffic = 0.1
)

// A flow is the traffic from one rank to another. Rates are in bytes a second of
// wall time, and shares are of wall time.
type flow struct {
	from, to       int
	sender, target string // the hosts, whose bandwidth their flows share
	rate, backlog  float64
	anyBacklog     float64 // of any of the sending rank's flows
	sample         float64 // the share that one sample stands for
}

// flowsOf returns the flows between nodes, or all flows if there is only one node.
func flowsOf(members []Member, excess []float64) []flow {
	host := func(rank int) string { return members[rank].Node }
	if !slices.ContainsFunc(members, func(m Member) bool { return m.Node != members[0].Node }) {
		host = strconv.Itoa
	}
	var flows []flow
	for from, m := range members {
		window := m.Record.GetFlowWindow().AsDuration().Seconds()
		for _, f := range m.Record.GetFlows() {
			to := int(f.GetPeer())
			if window <= 0 || to < 0 || to >= len(members) || host(from) == host(to) || f.GetBytes() == 0 {
				continue
			}
			flows = append(flows, flow{
				from: from, to: to, sender: host(from), target: host(to), rate: float64(f.GetBytes()) / window,
				// A receiver that is not reading yet also delays its acknowledgements.
				backlog:    max(0, f.GetBacklogged().AsDuration().Seconds()/window-max(0, excess[to])),
				anyBacklog: m.Record.GetBacklogged().AsDuration().Seconds() / window,
				sample:     recorder.SampleInterval.Seconds() / window,
			})
		}
	}
	return flows
}

type linkVerdict struct {
	ranks       []int // nil if no link is slower than the rest
	share, rate float64
}

// A load is the sum of the flows that leave a host, or that enter it.
type load struct{ rate, backlog float64 }

func (l load) plus(rate, backlog float64) load { return load{l.rate + rate, max(l.backlog, backlog)} }

func slowLink(members []Member, excess []float64) linkVerdict {
	flows := flowsOf(members, excess)
	if len(flows) == 0 {
		return linkVerdict{}
	}
	out, in := map[string]load{}, map[string]load{}
	for _, f := range flows {
		out[f.sender], in[f.target] = out[f.sender].plus(f.rate, max(f.anyBacklog, f.backlog)), in[f.target].plus(f.rate, f.backlog)
	}
	healthy := healthySpeed(flows)
	var slow []flow
	for _, f := range flows {
		if f.backlog-standardErrors*math.Sqrt(f.backlog*f.sample) < minBacklog {
			continue
		}
		// A flow that shares its sender or its receiver with others is not slow for that.
		sent, received := out[f.sender], in[f.target]
		if minSpeedRatio*max(sent.rate/sent.backlog, received.rate/received.backlog) <= healthy {
			slow = append(slow, f)
		}
	}
	byBacklog := func(a, b flow) int { return cmp.Compare(a.backlog, b.backlog) }
	if len(slow) == 0 {
		worst := slices.MaxFunc(flows, byBacklog)
		if sent := out[worst.sender]; worst.backlog >= minBacklog {
			return linkVerdict{share: min(sent.backlog, 1), rate: sent.rate / sent.backlog}
		}
		return linkVerdict{}
	}
	return blame(slow, slices.MaxFunc(slow, byBacklog))
}

// healthySpeed returns what the fastest third of the flows carry while they are
// backlogged. A slow host can spoil all the others, since acknowledgements cross
// its link too. They are pooled, as a fast flow is seldom seen with a backlog.
func healthySpeed(flows []flow) float64 {
	largest := slices.MaxFunc(flows, func(a, b flow) int { return cmp.Compare(a.rate, b.rate) })
	flows = slices.DeleteFunc(slices.Clone(flows), func(f flow) bool { return f.rate < minTraffic*largest.rate })
	unseen := unseenSamples * largest.sample
	slices.SortFunc(flows, func(a, b flow) int { return cmp.Compare(b.rate/(b.backlog+unseen), a.rate/(a.backlog+unseen)) })
	rate, backlog := 0.0, unseen
	for _, f := range flows[:(len(flows)+2)/3] {
		rate, backlog = rate+f.rate, backlog+f.backlog
	}
	return rate / backlog
}

// blame names the end of the worst flow at which more slow flows meet, or both
// ends if that does not tell them apart.
func blame(slow []flow, worst flow) linkVerdict {
	partners := map[string]map[string]bool{worst.sender: {}, worst.target: {}}
	var sent, received load
	for _, f := range slow {
		for host, others := range partners {
			if f.sender == host {
				others[f.target] = true
			} else if f.target == host {
				others[f.sender] = true
			}
		}
		if f.sender == worst.sender {
			sent = sent.plus(f.rate, f.anyBacklog)
		}
		if f.target == worst.target {
			received = received.plus(f.rate, f.backlog)
		}
	}
	ranks, l := []int{worst.from, worst.to}, sent.plus(0, worst.backlog)
	switch cmp.Compare(len(partners[worst.sender]), len(partners[worst.target])) {
	case +1:
		ranks = ranks[:1]
	case -1:
		ranks, l = ranks[1:], received
	default:
		l.backlog = worst.backlog
	}
	return linkVerdict{ranks: ranks, share: min(l.backlog, 1), rate: l.rate / l.backlog}
}
