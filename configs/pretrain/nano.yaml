# nano: TimesFM-X with 7.4M parameters, for one GPU. Give it the corpus with --data_root.
model:
  architecture: timesfmx
  context_length: 2048
  hidden_size: 256
  intermediate_size: 640
  num_hidden_layers: 8
  num_attention_heads: 4
  variate_attention_interval: 3

# Only subsets with a stated licence are trained on.
include: [
  ausgrid_weekly, beijing_air, bike_sharing, bitcoin, car_parts, covid_deaths, covid_mobility, elecdemand, hospital,
  kdd_cup_2018, m4_hourly, m4_weekly, nab, nn5_daily, saugeenday, sunspot, us_births, vehicle_trips,
]
held_out: [m4_yearly, cif_2016, nyc_taxi_od, stocks, pjm_load, usda_weather, valencia_air, los_loop, bitbrains]
validation_windows: 4608

# The corpus has under 5 million values, so a larger real share would be memorized.
synthetic_share: 0.93
resample_share: 0.6
mixup_share: 0.1
gap_share: 0.15
negation_share: 0.1
generators: &medium
  {readings: 30, load: 16, growth: 11, sales: 12, counts: 2, prices: 5, telemetry: 9, spectral: 11, waveform: 4}
shapes:
  - context_length: 2048
    generators: &long
      {readings: 36, load: 22, growth: 6, sales: 9, prices: 5, telemetry: 10, spectral: 9, waveform: 3}
  - {context_length: 1024, variates: 4, generators: *long}
  - {context_length: 640}
  - context_length: 192
    variates: 8
    generators: &short
      {readings: 17, load: 3, growth: 40, sales: 17, counts: 3, prices: 5, telemetry: 4, spectral: 9, waveform: 3}
  - {context_length: 1280, generators: *long}
  - {context_length: 1024, variates: 8}
  - {context_length: 128, generators: *short}
  - {context_length: 384, variates: 3}

time_limit: 1100
batch_size: 960
optimizer: muon
learning_rate: 3.0e-3
weight_decay: 0.05
schedule: linear
warmup_steps: 200
bf16: true
compile: true
workers: 6

eval_steps: 4000
save_steps: 4000
logging_steps: 500
