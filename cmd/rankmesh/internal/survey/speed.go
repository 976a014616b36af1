package survey

import (
	"fmt"
	"strings"
	"time"

	"github.com/rankmesh/rankmesh/cmd/rankmesh/internal/bottleneck"
)

// A speed is the verdict on a running job, with the ranks that it names.
type speed struct {
	bottleneck.Verdict
	blamed, unrecorded []*Rank
	step               *int64
}

func (r *Report) speed() speed {
	s := speed{Verdict: bottleneck.Verdict{Kind: bottleneck.None}}
	var members []bottleneck.Member
	running := !r.Finished
	for _, k := range r.where(func(k *Rank) bool { return k.Number >= 0 }) {
		m := bottleneck.Member{Node: k.Node}
		if r.current(k) && k.Record.GetEpoch() == r.Epoch {
			m.Record = k.Record
		} else {
			s.unrecorded = append(s.unrecorded, k)
		}
		members = append(members, m)
		running = running && (!r.current(k) || k.State() == "running")
		if p := k.Status.GetProgress(); p != nil && p.Steps != nil && (s.step == nil || p.GetSteps() > *s.step) {
			s.step = p.Steps
		}
	}
	if running {
		s.Verdict = bottleneck.Find(members)
	}
	for _, number := range s.Ranks {
		s.blamed = append(s.blamed, r.numbered(int32(number))...)
	}
	return s
}

// lines describes the job's pace and its bottleneck, as far as they are known.
func (s speed) lines() (lines []string) {
	var pace []string
	if s.step != nil {
		pace = append(pace, fmt.Sprint("step ", *s.step))
	}
	if s.Window == 0 {
		return pace
	}
	if s.StepsPerSecond > 0 {
		pace = append(pace, formatRate(s.StepsPerSecond)+" steps/s")
	}
	pace = append(pace, formatRate(s.CallsPerSecond)+" calls/s")
	return []string{
		fmt.Sprintf("%s; in the last %s the ranks spent %s computing, %s communicating and %s waiting", strings.Join(pace, ", "),
			formatDuration(s.Window), percent(s.Mean.Computing), percent(s.Mean.Communicating), percent(s.Mean.Waiting)),
		s.sentence(),
	}
}

func (s speed) sentence() string {
	var text string
	switch {
	case s.Window == 0:
		return "no bottleneck is known: the ranks have not recorded enough calls in a running epoch"
	case s.Kind == bottleneck.SlowRank:
		unit, rate := "call", s.CallsPerSecond
		if s.StepsPerSecond > 0 {
			unit, rate = "step", s.StepsPerSecond
		}
		text = fmt.Sprintf("bottleneck: %s %s later than the rest in the average %s, which costs them %s of their time",
			subject(s.blamed, "arrives", "arrive"), formatDuration(time.Duration(s.Share/rate*float64(time.Second))), unit, percent(s.Share))
	case s.Kind == bottleneck.SlowLink:
		link := "the link of " + who(s.blamed[0])
		if len(s.blamed) > 1 {
			link = fmt.Sprintf("the link from %s to %s", who(s.blamed[0]), who(s.blamed[1]))
		}
		text = fmt.Sprintf("bottleneck: %s carries about %s, and is full %s of the time", link, formatBitRate(s.Rate), percent(s.Share))
	default:
		text = "no bottleneck: no rank or link is slower than the rest"
		if s.Rate > 0 {
			text += fmt.Sprintf("; the busiest link is full %s of the time, at about %s", percent(s.Share), formatBitRate(s.Rate))
		}
	}
	if len(s.unrecorded) > 0 {
		text += "; " + subject(s.unrecorded, "gave no record, and is", "gave no record, and are") + " not judged"
	}
	return text
}

// shares returns nil if the rank's are unknown.
func (s speed) shares(k *Rank) *bottleneck.Shares {
	if k.Number < 0 || k.Number >= len(s.Shares) {
		return nil
	}
	return s.Shares[k.Number]
}

// speedJSON holds the fields that the verdict adds to a report's JSON.
type speedJSON struct {
	Step           *int64             `json:"step,omitempty"`
	StepsPerSecond float64            `json:"stepsPerSecond,omitempty"`
	CallsPerSecond float64            `json:"callsPerSecond,omitempty"`
	WindowSeconds  float64            `json:"windowSeconds,omitempty"`
	Shares         *bottleneck.Shares `json:"shares,omitempty"`
	Bottleneck     struct {
		Kind          string   `json:"kind"`
		Names         []string `json:"names"`
		Summary       string   `json:"summary"`
		Share         float64  `json:"share,omitempty"`
		BitsPerSecond float64  `json:"bitsPerSecond,omitempty"`
	} `json:"bottleneck"`
}

func (s speed) json() speedJSON {
	j := speedJSON{Step: s.step, StepsPerSecond: s.StepsPerSecond, CallsPerSecond: s.CallsPerSecond, WindowSeconds: s.Window.Seconds()}
	if s.Window > 0 {
		j.Shares = &s.Mean
	}
	b := &j.Bottleneck
	b.Kind, b.Names, b.Summary, b.Share, b.BitsPerSecond = s.Kind, []string{}, s.sentence(), s.Share, 8*s.Rate
	for _, k := range s.blamed {
		b.Names = append(b.Names, k.Name)
	}
	return j
}
