// Package test checks the Helm chart. The tests under the build tag "system"
// render it, and need helm. Those under "cluster" install it on the cluster
// that kubectl points at: start them with the script "run".
package test
