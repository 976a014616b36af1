package survey

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// transports lists the peers that a rank reaches by each transport, as in "lane:2,3 shm:1".
func (r *Rank) transports() string {
	peers := map[string][]int32{}
	for _, l := range r.Status.GetLinks() {
		if name := l.GetTransport(); name != "" {
			peers[name] = append(peers[name], l.GetRank())
		}
	}
	var groups []string
	for _, name := range slices.Sorted(maps.Keys(peers)) {
		groups = append(groups, name+":"+numbers(peers[name]))
	}
	return strings.Join(groups, " ")
}

// fallbacks says why links use a slower transport than their place allows, with
// a line for each reason.
func (r *Report) fallbacks() string {
	var b strings.Builder
	var told []string
	nodes := map[string]string{}
	for _, k := range r.Ranks {
		nodes[k.Name] = k.Node
	}
	for _, k := range r.where(r.current) {
		for _, l := range k.Status.GetLinks() {
			reason, best := l.GetTransportReason(), l.GetTransport() == "lane" && nodes[l.GetName()] != k.Node
			if reason != "" && !best && len(told) < maxNames && !slices.Contains(told, reason) {
				told = append(told, reason)
				fmt.Fprintf(&b, "%s reaches rank %d by %s: %s\n", who(k), l.GetRank(), escape(l.GetTransport()), escape(reason))
			}
		}
	}
	return b.String()
}
