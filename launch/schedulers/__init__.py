"""Job descriptions for `everstep submit`. Every host runs `everstep agent`, and the first starts the job."""
